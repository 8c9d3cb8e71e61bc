// Runs compiled kernels, one fiber a thread, for requests on stdin (see device.py).
//
// Each launch runs twice: threads and threadgroups in ascending order over memory poisoned
// with NaN, then in descending order over a huge finite value, since max drops NaN. Results
// that differ mean a race, a read of something unwritten, or an output left unwritten.

#include <dlfcn.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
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

constexpr int SIMD = 32, MOST_THREADS = 256;
constexpr size_t STACK_BYTES = 256 << 10, MOST_THREADGROUP_BYTES = 32 << 10;

struct Thread {  // EmulatorThread in preamble.h
  uint32_t in_grid[3], in_group[3], group[3], grid_size[3], group_size[3], groups[3];
  uint32_t index, lane, simdgroup;
};

enum State { READY, AT_SHUFFLE, AT_BARRIER, DONE };

struct Fiber {
  Thread thread;
  State state;
  uint32_t offered, received;
  int source;
  unsigned products;  // how many matrix products it has made in this threadgroup
  void* context[5];
};

void (*entry)(void**, Thread*);
std::vector<void*> arguments;
std::map<int, std::vector<char>> threadgroup_memory;
Fiber fibers[MOST_THREADS], *running;
void* scheduler[5];
char poison;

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
  context.uc_stack.ss_sp = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, fiber_main, 0);
  running = &fiber;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// Runs one simdgroup until each of its lanes is at a barrier or done.
void run_simdgroup(Fiber* lanes, int count, bool descending) {
  for (bool shuffled = true; shuffled;) {
    for (int i = 0; i < count; ++i) {
      running = &lanes[descending ? count - 1 - i : i];
      if (running->state == READY) switch_to(scheduler, running->context);
    }
    const int waiting = std::count_if(lanes, lanes + count, [](Fiber& f) { return f.state == AT_SHUFFLE; });
    shuffled = waiting > 0;
    if (shuffled && waiting < count) fail("only some lanes of a simdgroup reached a shuffle");
    for (int i = 0; shuffled && i < count; ++i) {
      if (lanes[i].source >= count) fail("a shuffle read a lane that does not exist");
      lanes[i].received = lanes[lanes[i].source].offered;
      lanes[i].state = READY;
    }
  }
}

void run_threadgroup(Thread shared, const uint32_t* whole, bool descending) {
  const uint32_t* size = shared.group_size;
  const int count = size[0] * size[1] * size[2], simdgroups = (count + SIMD - 1) / SIMD;
  for (int i = 0; i < count; ++i) {
    Thread& t = fibers[i].thread = shared;
    t.in_group[0] = i % size[0], t.in_group[1] = i / size[0] % size[1], t.in_group[2] = i / size[0] / size[1];
    for (int d = 0; d < 3; ++d) t.in_grid[d] = t.group[d] * whole[d] + t.in_group[d];
    fibers[i].products = 0;
    t.index = i, t.lane = i % SIMD, t.simdgroup = i / SIMD;
  }
  for (auto& [id, memory] : threadgroup_memory) std::fill(memory.begin(), memory.end(), poison);
  for (int done = 0; done < count;) {
    for (int i = 0; i < count; ++i) fibers[i].state = READY;
    for (int i = 0; i < simdgroups; ++i) {
      const int first = (descending ? simdgroups - 1 - i : i) * SIMD;
      run_simdgroup(fibers + first, std::min(SIMD, count - first), descending);
    }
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

struct Buffer {
  char *allocation, *data;
  size_t bytes;
  bool output;
  std::string first_result;
};

void serve() {
  std::string library(number(), 0);
  receive(library.data(), library.size());
  void* handle = dlopen(library.c_str(), RTLD_NOW);
  if (!handle) fail(dlerror());
  entry = reinterpret_cast<decltype(entry)>(dlsym(handle, "emulator_entry"));
  uint32_t grid[3], group[3];
  for (uint32_t& size : grid) size = number();
  for (uint32_t& size : group) size = number();
  if (group[0] * group[1] * group[2] > MOST_THREADS) fail("more than 256 threads in a threadgroup");

  // Each buffer has its exact size, at the address modulo 16 that its array had.
  std::vector<Buffer> buffers(number());
  arguments.clear();
  for (Buffer& b : buffers) {
    b.output = number(), b.bytes = number();
    const size_t skew = number(), origin = number();
    b.allocation = static_cast<char*>(malloc(skew + b.bytes));
    b.data = b.allocation + skew;
    __asan_poison_memory_region(b.allocation, skew);
    if (!b.output) receive(b.data, b.bytes);
    arguments.push_back(b.data + origin);
  }

  threadgroup_memory.clear();
  for (bool descending : {false, true}) {
    poison = descending ? 0x7b : 0xff;
    for (Buffer& b : buffers) if (b.output) memset(b.data, poison, b.bytes);
    run_grid(grid, group, descending);
    for (Buffer& b : buffers) {
      if (b.output && !descending) b.first_result.assign(b.data, b.bytes);
      if (b.output && memcmp(b.first_result.data(), b.data, b.bytes)) {
        fail("the result depends on the order of threads or on uninitialised memory");
      }
    }
  }
  for (Buffer& b : buffers) {
    if (b.output) fwrite(b.data, 1, b.bytes, stdout);
    free(b.allocation);
  }
  fflush(stdout);
}

}  // namespace

extern "C" {

void emulator_barrier() { wait(AT_BARRIER); }

int emulator_lane() { return running->thread.lane; }

uint32_t emulator_exchange(uint32_t value, int lane) {
  running->offered = value, running->source = lane;
  wait(AT_SHUFFLE);
  return running->received;
}

// `operands` holds a lane's two elements of C, of A and of B, and the first two become those of
// A x B + C. One lane may start the next product before another has read this one's operands,
// so there are two sets of them.
void emulator_multiply_accumulate(float* operands) {
  static float left[2][8][8], right[2][8][8];
  const int lane = running->thread.lane, set = running->products++ % 2;
  const int row = lane / 16 * 4 + lane / 2 % 4, column = lane / 8 % 2 * 4 + lane % 2 * 2;
  std::copy_n(operands + 2, 2, &left[set][row][column]);
  std::copy_n(operands + 4, 2, &right[set][row][column]);
  emulator_exchange(0, SIMD - 1);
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
  for (;;) serve();
}
