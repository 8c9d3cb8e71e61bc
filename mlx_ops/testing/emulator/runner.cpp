// Runs compiled kernels, one fiber a thread, for requests on stdin (see device.py).
//
// Each launch runs twice: threads and threadgroups in ascending order over memory poisoned
// with NaN, then in descending order over a huge finite value, since max drops NaN. Results
// that differ mean a race, a read of something unwritten, or an output left unwritten, and
// more runs tell which. A kernel with atomics may depend on the order, so it keeps the first.

#include <dlfcn.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace {

constexpr int SIMD = 32, MOST_THREADS = 1024, MOST_PORTABLE_THREADS = 256, SHARED_BYTES = 32;
constexpr size_t STACK_BYTES = 256 << 10, GUARD_BYTES = 64 << 10, MOST_THREADGROUP_BYTES = 32 << 10;

struct Thread {  // EmulatorThread in preamble.h
  uint32_t in_grid[3], in_group[3], group[3], grid_size[3], group_size[3], groups[3];
  uint32_t index, lane, simdgroup;
  uint32_t whole_group_size[3], simdgroups, lanes;
};

enum State { READY, AT_SHUFFLE, AT_BARRIER, DONE };

struct Fiber {
  Thread thread;
  State state;
  char offered[SHARED_BYTES];
  uintptr_t entry_frame, call_site;
  unsigned products;  // how many matrix products it has made in this threadgroup
  void* context[5];
  char* guard;  // the pages below its stack, which no access may touch
};

void (*entry)(void**, Thread*);
std::vector<void*> arguments;
std::map<int, std::vector<char>> threadgroup_memory;
Fiber fibers[MOST_THREADS], *running;
void* scheduler[5];
char poison;
bool portable, used_atomics;
bool in_step;  // whether simdgroups take turns at each SIMD-group function, not only at barriers

// What the lanes of a simdgroup offered last. See include/metal_simdgroup.
struct Shared {
  alignas(SHARED_BYTES) char values[SIMD + 3][SHARED_BYTES];
  uint32_t active;
} shared[MOST_THREADS / SIMD];

[[noreturn]] void fail(const char* why) {
  fprintf(stderr, "%s\n", why);
  _Exit(1);
}

// swapcontext makes a system call, so it only starts fibers; these builtins switch them.
[[gnu::noipa]] void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] void switch_to(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void wait(State why) {
  running->state = why;
  switch_to(running->context, scheduler);
}

void fiber_main() {
  for (;;) {
    wait(DONE);
    entry(arguments.data(), &running->thread);
  }
}

[[gnu::noipa]] void start(Fiber& fiber) {
  static ucontext_t context;
  getcontext(&context);
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS;
  fiber.guard = static_cast<char*>(mmap(nullptr, GUARD_BYTES + STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0));
  mprotect(fiber.guard, GUARD_BYTES, PROT_NONE);
  context.uc_stack.ss_sp = fiber.guard + GUARD_BYTES;
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, fiber_main, 0);
  running = &fiber;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// The address sanitizer has given signals a stack of their own, and reports any other bad address.
struct sigaction sanitizers_handler;

void on_bad_address(int signal, siginfo_t* info, void* context) {
  if (size_t(static_cast<char*>(info->si_addr) - running->guard) < GUARD_BYTES) {
    fail("a thread has more than 256 KB of local variables");
  }
  sanitizers_handler.sa_sigaction(signal, info, context);
}

// Runs the lanes of a simdgroup until they wait, and says whether that is in a SIMD-group function.
bool advance(Fiber* lanes, int count, bool descending) {
  for (int i = 0; i < count; ++i) {
    running = &lanes[descending ? count - 1 - i : i];
    if (running->state == READY) switch_to(scheduler, running->context);
  }
  auto& [values, active] = shared[lanes->thread.simdgroup];
  active = 0;
  memset(values, poison, sizeof values);
  values[SIMD + 1][0] = 0;
  for (int i = 0; i < count; ++i) {
    if (lanes[i].state != AT_SHUFFLE) continue;
    active |= 1u << i;
    if (lanes[i].call_site != lanes[__builtin_ctz(active)].call_site) {
      fail("the emulator lacks SIMD-group functions in divergent branches: lanes reached different ones");
    }
    memcpy(values[i], lanes[i].offered, SHARED_BYTES);
    lanes[i].state = READY;
  }
  if (portable && active != 0 && active != ~0u) fail("only some lanes of a simdgroup reached a shuffle");
  return active != 0;
}

// Runs every thread until it is at a barrier or done.
void run_to_barrier(int count, int simdgroups, bool descending) {
  for (bool more = true; more;) {
    more = false;
    for (int i = 0; i < simdgroups; ++i) {
      const int first = (descending ? simdgroups - 1 - i : i) * SIMD;
      while (advance(fibers + first, std::min(SIMD, count - first), descending)) {
        if ((more |= in_step)) break;
      }
    }
  }
}

void run_threadgroup(Thread common, const uint32_t* whole, bool descending) {
  const uint32_t* size = common.group_size;
  const int count = size[0] * size[1] * size[2], simdgroups = (count + SIMD - 1) / SIMD;
  for (int i = 0; i < count; ++i) {
    Thread& t = fibers[i].thread = common;
    t.in_group[0] = i % size[0], t.in_group[1] = i / size[0] % size[1], t.in_group[2] = i / size[0] / size[1];
    for (int d = 0; d < 3; ++d) t.in_grid[d] = t.group[d] * whole[d] + t.in_group[d];
    fibers[i].products = 0;
    t.index = i, t.lane = i % SIMD, t.simdgroup = i / SIMD, t.simdgroups = simdgroups, t.lanes = SIMD;
    std::copy_n(whole, 3, t.whole_group_size);
  }
  for (auto& [id, memory] : threadgroup_memory) std::fill(memory.begin(), memory.end(), poison);
  for (int done = 0; done < count;) {
    for (int i = 0; i < count; ++i) fibers[i].state = READY;
    run_to_barrier(count, simdgroups, descending);
    done = std::count_if(fibers, fibers + count, [](Fiber& f) { return f.state == DONE; });
    if (done > 0 && done < count) fail("only some threads of a threadgroup reached a barrier");
  }
}

// As on Metal, the last threadgroup along each axis may be partial.
void run_grid(const uint32_t* grid, const uint32_t* whole, bool descending) {
  Thread t = {};
  size_t total = 1;
  for (int d = 0; d < 3; ++d) t.grid_size[d] = grid[d], total *= t.groups[d] = (grid[d] + whole[d] - 1) / whole[d];
  for (size_t i = 0; i < total; ++i) {
    size_t rest = descending ? total - 1 - i : i;
    for (int d = 0; d < 3; rest /= t.groups[d++]) {
      t.group[d] = rest % t.groups[d];
      t.group_size[d] = std::min(whole[d], grid[d] - t.group[d] * whole[d]);
    }
    run_threadgroup(t, whole, descending);
  }
}

void receive(void* to, size_t bytes) {
  if (fread(to, 1, bytes, stdin) != bytes) _Exit(0);
}

uint64_t number() {
  uint64_t value;
  receive(&value, sizeof value);
  return value;
}

std::string text() {
  std::string value(number(), 0);
  receive(value.data(), value.size());
  return value;
}

struct Buffer {
  std::string name;
  char *allocation, *data;
  size_t bytes;
  bool output;
  std::string initial;  // one element of an output that has an init_value
};

std::vector<Buffer> buffers;

// Runs the grid over memory that holds these bytes, and returns the outputs.
std::vector<std::string> run(const uint32_t* grid, const uint32_t* group, bool descending, char in_scratch, char in_outputs) {
  poison = in_scratch;
  for (Buffer& b : buffers) {
    for (size_t i = 0; b.output && i < b.bytes; ++i) b.data[i] = b.initial.empty() ? in_outputs : b.initial[i % b.initial.size()];
  }
  run_grid(grid, group, descending);
  std::vector<std::string> outputs;
  for (Buffer& b : buffers) outputs.emplace_back(b.data, b.output ? b.bytes : 0);
  return outputs;
}

// Hardware seldom lets a simdgroup get far ahead, so working kernels may have a race that needs that.
// Such a kernel runs again `in_step`, and device.py warns of it.
std::vector<std::string> checked_run(const uint32_t* grid, const uint32_t* group) {
  const char nan = char(0xff), huge = 0x7b;
  used_atomics = false;
  const auto first = run(grid, group, false, nan, nan);
  if (first == run(grid, group, !used_atomics, huge, huge)) return first;
  if (first != run(grid, group, false, huge, nan)) {
    fail("the result depends on uninitialised threadgroup memory, as after a missing barrier, or on an inactive lane");
  }
  const auto other = run(grid, group, false, nan, huge);
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (first[i] != other[i]) fail(("part of " + buffers[i].name + " is uninitialised: write all of it, or pass init_value").c_str());
  }
  if (!portable && !in_step) {
    in_step = true;
    return checked_run(grid, group);
  }
  fail("the result depends on the order of threads: a barrier is missing, or two threads write one element");
}

void serve() {
  const std::string library = text();
  void* handle = dlopen(library.c_str(), RTLD_NOW);
  if (!handle) fail((std::string("the emulator lacks a function: ") + dlerror()).c_str());
  entry = reinterpret_cast<decltype(entry)>(dlsym(handle, "emulator_entry"));
  portable = number();
  uint32_t grid[3], group[3];
  for (uint32_t& size : grid) size = number();
  for (uint32_t& size : group) size = number();
  const uint64_t threads = uint64_t(group[0]) * group[1] * group[2];
  if (threads > MOST_THREADS) fail("more than 1,024 threads in a threadgroup");
  if (portable && threads > MOST_PORTABLE_THREADS) fail("more than 256 threads in a threadgroup");

  // Each buffer has its exact size, at the address modulo 16 that its array had.
  buffers.assign(number(), Buffer());
  arguments.clear();
  for (Buffer& b : buffers) {
    b.name = text(), b.output = number(), b.bytes = number();
    const size_t skew = number(), origin = number();
    b.allocation = static_cast<char*>(malloc(skew + b.bytes));
    b.data = b.allocation + skew;
    __asan_poison_memory_region(b.allocation, skew);
    if (b.output) b.initial = text();
    else receive(b.data, b.bytes);
    arguments.push_back(b.data + origin);
  }

  threadgroup_memory.clear();
  in_step = false;
  for (const std::string& output : checked_run(grid, group)) fwrite(output.data(), 1, output.size(), stdout);
  putchar(in_step);
  for (Buffer& b : buffers) free(b.allocation);
  fflush(stdout);
}

}  // namespace

extern "C" {

void emulator_barrier() { wait(AT_BARRIER); }

int emulator_lane() { return running->thread.lane; }

void emulator_enter(uintptr_t frame) { running->entry_frame = frame; }

void emulator_note_atomic() { used_atomics = true; }

// A call site is the chain of return addresses from `frame` up to the kernel's entry.
char* emulator_share(void* value, size_t bytes, uint32_t* active, uintptr_t frame) {
  running->call_site = 0;
  for (; frame != running->entry_frame; frame = reinterpret_cast<uintptr_t*>(frame)[0]) {
    running->call_site = running->call_site * 1000003 + reinterpret_cast<uintptr_t*>(frame)[1];
  }
  if (bytes) memcpy(running->offered, value, bytes);
  wait(AT_SHUFFLE);
  *active = shared[running->thread.simdgroup].active;
  return shared[running->thread.simdgroup].values[0];
}

// The address sanitizer calls this before it prints its own report.
void __asan_on_error() {
  const char* address = static_cast<char*>(__asan_get_report_address());
  const char* name = "an array";
  for (Buffer& b : buffers) {
    if (address >= b.data - 256 && address < b.data + b.bytes + 256) name = b.name.c_str();
  }
  fprintf(stderr, "an access is out of bounds of %s\n", name);
}

// `operands` holds a lane's two elements of C, of A and of B, and the first two become those of
// A x B + C. One lane may start the next product before another has read this one's operands,
// so there are two sets of them.
void emulator_multiply_accumulate(float* operands, uintptr_t frame) {
  static float operands_of[MOST_THREADS / SIMD][2][2][8][8];
  auto& [left, right] = operands_of[running->thread.simdgroup];
  const int lane = running->thread.lane, set = running->products++ % 2;
  const int row = lane / 16 * 4 + lane / 2 % 4, column = lane / 8 % 2 * 4 + lane % 2 * 2;
  std::copy_n(operands + 2, 2, &left[set][row][column]);
  std::copy_n(operands + 4, 2, &right[set][row][column]);
  uint32_t active;
  emulator_share(operands, 0, &active, frame);
  if (active != ~0u) fail("only some lanes of a simdgroup reached a matrix product");
  for (int k = 0; k < 8; ++k) {
    for (int c = 0; c < 2; ++c) operands[c] += left[set][row][k] * right[set][k][column + c];
  }
}

void* emulator_threadgroup_memory(int id, size_t bytes) {
  auto [found, fresh] = threadgroup_memory.try_emplace(id, bytes, poison);
  size_t total = 0;
  for (auto& [_, memory] : threadgroup_memory) total += memory.size();
  if (fresh && total > MOST_THREADGROUP_BYTES) fail("more than 32 KB of threadgroup memory");
  return found->second.data();
}

// float to bfloat, which clang calls and older libgcc lacks. It returns in the low half of a float register.
float __truncsfbf2(float x) {
  uint32_t bits;
  memcpy(&bits, &x, 4);
  bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  memcpy(&x, &bits, 4);
  return x;
}

}  // extern "C"

int main() {
#ifdef __x86_64__
  _mm_setcsr(_mm_getcsr() | 0x8040);  // flush denormals, as Metal may
#endif
  for (Fiber& fiber : fibers) start(fiber);
  struct sigaction handler = {};
  handler.sa_sigaction = on_bad_address, handler.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGSEGV, &handler, &sanitizers_handler);
  for (;;) serve();
}
