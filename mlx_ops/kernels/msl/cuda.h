// Metal's names for CUDA, and the CUDA twins of the primitives in metal.h.

#define device
#define constant
#define thread
#define threadgroup
#define inline __forceinline__
#define thread_position_in_threadgroup threadIdx
#define threadgroup_position_in_grid blockIdx
#define threads_per_threadgroup blockDim
#define threadgroups_per_grid gridDim
#define threadgroup_barrier(flags) __syncthreads()
#define simd_shuffle_xor(x, lanes) __shfl_xor_sync(~0u, x, lanes)
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#undef INFINITY
#undef NAN
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)

typedef unsigned int uint;
typedef unsigned short ushort;
typedef __nv_bfloat16 bfloat;

namespace ops {

namespace precise {
using ::log;
}

template <typename To, typename From>
inline To as_type(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Whole words, so that two 16-bit values share a register until they are used.
template <typename T, int N>
struct Pack {
  uint word[sizeof(T) * N / 4];
};

template <typename T, int N>
inline T value(const Pack<T, N>& pack, int i) {
  T item;
  memcpy(&item, (const char*)pack.word + i * sizeof(T), sizeof(T));
  return item;
}

template <int N>
inline float value(const Pack<bfloat, N>& pack, int i) {
  return __uint_as_float(i % 2 ? pack.word[i / 2] & 0xffff0000u : pack.word[i / 2] << 16);
}

template <int W>
struct alignas(4 * W) Words {
  uint word[W];
};

// A pack at a misaligned address is cut out of the two aligned blocks that it
// straddles. Each holds a byte of the pack, so neither leaves the allocation.
template <typename T, int N, int C, typename I>
inline void load_packs(Pack<T, N> (&packs)[C], const T* from, I step, I room) {
  constexpr int W = sizeof(T) * N / 4;
  const uint skew = size_t(from) % (4 * W);
  const T* base = from - skew / sizeof(T);
  if (skew == 0) {
    UNROLL for (int c = 0; c < C; ++c) {
      if (c * step < room) packs[c] = as_type<Pack<T, N>>(*(const Words<W>*)(from + c * step));
    }
    return;
  }
  UNROLL for (int c = 0; c < C; ++c) {
    Words<W> low = {}, high = {};
    if (c * step < room) low = *(const Words<W>*)(base + c * step);
    if (c * step < room) high = *(const Words<W>*)(base + c * step + N);
    uint w[2 * W];
    UNROLL for (int i = 0; i < W; ++i) w[i] = low.word[i], w[W + i] = high.word[i];
    UNROLL for (int by = W / 2; by > 0; by /= 2) {
      UNROLL for (int i = 0; i < W + by; ++i) w[i] = skew & 4 * by ? w[i + by] : w[i];
    }
    UNROLL for (int i = 0; i < W; ++i) packs[c].word[i] = __funnelshift_r(w[i], w[i + 1], 8 * skew);
  }
}

template <typename T, int N>
inline void gather(Pack<T, N>& pack, const T* from, int64_t stride) {
  T items[N];
  UNROLL for (int i = 0; i < N; ++i) items[i] = from[i * stride];
  memcpy(pack.word, items, sizeof(pack));
}

template <typename T, typename U>
inline void round_pair(T* to, U a, U b) { to[0] = T(a), to[1] = T(b); }
inline void round_pair(half* to, float a, float b) { *(half2*)to = __floats2half2_rn(a, b); }
inline void round_pair(bfloat* to, float a, float b) { *(__nv_bfloat162*)to = __floats2bfloat162_rn(a, b); }

template <typename T, typename U, int N>
inline void store(T* to, const U (&values)[N]) {
  alignas(16) T items[N];
  UNROLL for (int i = 0; i < N; i += 2) round_pair(items + i, values[i], values[i + 1]);
  Words<sizeof(items) / 4> words;
  memcpy(&words, items, sizeof(items));
  *(decltype(words)*)to = words;
}

template <typename T, int N, int C, typename I>
inline void stash_packs(Pack<T, N> (&packs)[C], uint* to, int apart, const T* from, I step, I room) {
  const bool direct = sizeof(packs[0]) == 16 && size_t(from) % 16 == 0;
  if (!direct) load_packs(packs, from, step, room);
  UNROLL for (int c = 0; c < C; ++c) {
    const uint slot = __cvta_generic_to_shared(to + c * apart);
    if (c * step >= room) continue;
    if (direct) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(slot), "l"(from + c * step) : "memory");
    else *(Words<sizeof(T) * N / 4>*)(to + c * apart) = as_type<Words<sizeof(T) * N / 4>>(packs[c]);
  }
}

inline void end_stash_batch() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// The instruction takes its count only as a literal, and a lower one is safe.
inline void await_stash(int later) {
  if (later >= 3) asm volatile("cp.async.wait_group 3;" ::: "memory");
  else if (later == 2) asm volatile("cp.async.wait_group 2;" ::: "memory");
  else if (later == 1) asm volatile("cp.async.wait_group 1;" ::: "memory");
  else asm volatile("cp.async.wait_group 0;" ::: "memory");
}

template <typename T, int N>
inline void unstash(Pack<T, N>& pack, uint* from) {
  pack = as_type<Pack<T, N>>(*(Words<sizeof(T) * N / 4>*)from);
}

// Fetches into L2 the whole 16-byte blocks of the range. Needs sm_90.
template <typename T>
inline void will_read(const T* from, int count) {
  const size_t end = size_t(from + count) / 16 * 16;
  ROLLED for (size_t at = (size_t(from) + 15) / 16 * 16; at < end; at += 8192) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(at), "r"(min(uint(end - at), 8192u)));
  }
}

inline float rounded_product(float a, float b) { return __fmul_rn(a, b); }

// The hardware approximations: within 2 ULP, within 2^-22 absolute near 1, and within 1 ULP.
inline float two_to(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline float log_two(float x) { return __log2f(x); }

inline float inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace ops
