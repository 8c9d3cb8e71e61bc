// Metal's names for CUDA, and the CUDA forms of the primitives that metal.h describes.
#pragma once

#define device
#define constant
#define thread
#define threadgroup
#define inline __forceinline__
#define thread_index_in_simdgroup ((threadIdx.y * blockDim.x + threadIdx.x) % 32)
#define simdgroup_index_in_threadgroup ((threadIdx.y * blockDim.x + threadIdx.x) / 32)
#define threadgroup_position_in_grid blockIdx
#define threads_per_threadgroup blockDim
#define threadgroups_per_grid gridDim
#define threadgroup_barrier(flags) __syncthreads()
#define simd_any(vote) __any_sync(~0u, vote)
#define simd_ballot(vote) __ballot_sync(~0u, vote)
#define simd_shuffle_xor(x, lanes) __shfl_xor_sync(~0u, x, lanes)
#define simd_shuffle(x, lane) __shfl_sync(~0u, x, lane)
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define UNROLL_ON_CUDA UNROLL
#define THREADGROUP_MEMORY(name, words) extern __shared__ __align__(16) uint name[];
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

inline int ctz(int x) { return __ffs(x) - 1; }

inline float simd_max(float x) {
  UNROLL
  for (int distance = 1; distance < 32; distance *= 2) x = fmax(x, simd_shuffle_xor(x, distance));
  return x;
}

inline float simd_sum(float x) {
  UNROLL
  for (int distance = 1; distance < 32; distance *= 2) x += simd_shuffle_xor(x, distance);
  return x;
}

// A pack holds whole words, so that two 16-bit values share a register until they are used.
template <typename T, int N>
struct Pack {
  uint word[sizeof(T) * N / 4];
};

template <typename T, int N>
inline T element(const Pack<T, N>& pack, int i) {
  T item;
  memcpy(&item, (const char*)pack.word + i * sizeof(T), sizeof(T));
  return item;
}

template <int N>
inline float element(const Pack<bfloat, N>& pack, int i) {
  return __uint_as_float(i % 2 ? pack.word[i / 2] & 0xffff0000u : pack.word[i / 2] << 16);
}

template <int W>
struct alignas(4 * W) Words {
  uint word[W];
};

// A pack at a misaligned address is cut out of the two aligned blocks that it
// straddles. Each holds a byte of the pack, so neither leaves the allocation.
template <typename T, int N, int P, typename I>
inline void load_packs(Pack<T, N> (&packs)[P], const T* from, I step, I limit) {
  constexpr int W = sizeof(T) * N / 4;
  const uint misalignment = size_t(from) % (4 * W);
  const T* base = from - misalignment / sizeof(T);
  if (misalignment == 0) {
    UNROLL
    for (int p = 0; p < P; ++p) {
      if (p * step < limit) packs[p] = as_type<Pack<T, N>>(*(const Words<W>*)(from + p * step));
    }
    return;
  }
  UNROLL
  for (int p = 0; p < P; ++p) {
    Words<W> low = {}, high = {};
    if (p * step < limit) low = *(const Words<W>*)(base + p * step);
    if (p * step < limit) high = *(const Words<W>*)(base + p * step + N);
    uint w[2 * W];
    UNROLL
    for (int i = 0; i < W; ++i) w[i] = low.word[i], w[W + i] = high.word[i];
    UNROLL
    for (int by = W / 2; by > 0; by /= 2) {
      UNROLL
      for (int i = 0; i < W + by; ++i) w[i] = misalignment & 4 * by ? w[i + by] : w[i];
    }
    UNROLL
    for (int i = 0; i < W; ++i) packs[p].word[i] = __funnelshift_r(w[i], w[i + 1], 8 * misalignment);
  }
}

template <typename T, int N>
inline void gather(Pack<T, N>& pack, const T* from, int64_t stride) {
  T items[N];
  UNROLL
  for (int i = 0; i < N; ++i) items[i] = from[i * stride];
  memcpy(pack.word, items, sizeof(pack));
}

template <typename T, typename U>
inline void round_pair(T* to, U a, U b) {
  to[0] = T(a), to[1] = T(b);
}
inline void round_pair(half* to, float a, float b) { *(half2*)to = __floats2half2_rn(a, b); }
inline void round_pair(bfloat* to, float a, float b) { *(__nv_bfloat162*)to = __floats2bfloat162_rn(a, b); }

template <typename T, typename U, int N>
inline void store(T* to, const U (&values)[N]) {
  alignas(16) T items[N];
  UNROLL
  for (int i = 0; i < N; i += 2) round_pair(items + i, values[i], values[i + 1]);
  Words<sizeof(items) / 4> words;
  memcpy(&words, items, sizeof(items));
  *(decltype(words)*)to = words;
}

template <int N, typename T>
inline void copy_pack(T* to, const T* from) {
  *(Words<sizeof(T) * N / 4>*)to = *(const Words<sizeof(T) * N / 4>*)from;
}

// A card before compute capability 8 has no asynchronous copy, and goes through its registers.
constexpr bool COPIES_ARE_ASYNC = __CUDA_ARCH__ >= 800;

// Each copy brings its whole line of 128 bytes into L2. A threadgroup of strided rows may need only
// half of a line, and its neighbour then finds the other half there.
template <typename T, int N, int P, typename I>
inline void start_copies(Pack<T, N> (&packs)[P], uint* to, int pitch, const T* from, I step, I limit) {
  const bool direct = COPIES_ARE_ASYNC && sizeof(packs[0]) == 16 && size_t(from) % 16 == 0;
  if (!direct) load_packs(packs, from, step, limit);
  UNROLL
  for (int p = 0; p < P; ++p) {
    const uint address = __cvta_generic_to_shared(to + p * pitch);
    if (p * step >= limit) continue;
    if (direct)
      asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(address), "l"(from + p * step)
                   : "memory");
    else *(Words<sizeof(T) * N / 4>*)(to + p * pitch) = as_type<Words<sizeof(T) * N / 4>>(packs[p]);
  }
}

inline void commit_copies() {
  if (COPIES_ARE_ASYNC) asm volatile("cp.async.commit_group;" ::: "memory");
}

// The instruction takes its count only as a literal, and a lower one is safe.
inline void wait_for_copies(int pending) {
  if (!COPIES_ARE_ASYNC) return;
  if (pending >= 3) asm volatile("cp.async.wait_group 3;" ::: "memory");
  else if (pending == 2) asm volatile("cp.async.wait_group 2;" ::: "memory");
  else if (pending == 1) asm volatile("cp.async.wait_group 1;" ::: "memory");
  else asm volatile("cp.async.wait_group 0;" ::: "memory");
}

template <typename T, int N>
inline void load_copied(Pack<T, N>& pack, uint* from) {
  pack = as_type<Pack<T, N>>(*(Words<sizeof(T) * N / 4>*)from);
}

// Fetches into L2 the whole 16-byte blocks of the range. This needs compute capability 9.
template <typename T>
inline void prefetch(const T* from, int count) {
  const size_t end = size_t(from + count) / 16 * 16;
  NO_UNROLL
  for (size_t at = (size_t(from) + 15) / 16 * 16; at < end; at += 8192) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(at), "r"(min(uint(end - at), 8192u)));
  }
}

inline float rounded_product(float a, float b) { return __fmul_rn(a, b); }

// The hardware's exp2 is within 2 ULP, its log2 within 2^-22 near 1, and its reciprocal within 1 ULP.
inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline float fast_log2(float x) { return __log2f(x); }

inline float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace ops
