// The primitives that differ between GPUs, for Metal. cuda.h has the same names.
// The runtime puts one of the two before every kernel.
#pragma once

#define UNROLL _Pragma("clang loop unroll(full)")
#define NO_UNROLL _Pragma("clang loop unroll(disable)")
// This marks a loop that gains from unrolling on CUDA, but would make a Metal kernel too large.
#define UNROLL_ON_CUDA NO_UNROLL

// An array that is passed to a function which is not inlined would leave the registers.
#define inline __attribute__((always_inline)) inline

// A kernel's threadgroup memory, in 32-bit words.
#define THREADGROUP_MEMORY(name, words) threadgroup uint name[words];

namespace ops {

// A pack is N adjacent elements of an array, which one wide load reads.
template <typename T, int N>
struct Pack {
  T item[N];
};

template <typename T, int N>
inline T element(thread const Pack<T, N>& pack, int i) {
  return pack.item[i];
}

// Packed vectors need only their element's alignment, so any offset loads wide.
template <int N>
inline void load(thread Pack<float, N>& pack, device const float* from) {
  UNROLL
  for (int i = 0; i < N; i += 4) {
    const packed_float4 four = *reinterpret_cast<device const packed_float4*>(from + i);
    UNROLL
    for (int j = 0; j < 4; ++j) pack.item[i + j] = four[j];
  }
}

template <typename T, int N>
inline void load_halves(thread Pack<T, N>& pack, device const T* from) {
  UNROLL
  for (int i = 0; i < N; i += 4) {
    const packed_ushort4 four = *reinterpret_cast<device const packed_ushort4*>(from + i);
    UNROLL
    for (int j = 0; j < 4; ++j) pack.item[i + j] = as_type<T>(ushort(four[j]));
  }
}

template <int N>
inline void load(thread Pack<half, N>& pack, device const half* from) {
  load_halves(pack, from);
}

template <int N>
inline void load(thread Pack<bfloat, N>& pack, device const bfloat* from) {
  load_halves(pack, from);
}

// This form takes integers, bools, threadgroup memory, and the `constant` pointer that MLX
// gives an input of under 8 elements.
template <typename T, int N, typename Pointer>
inline void load(thread Pack<T, N>& pack, Pointer from) {
  UNROLL
  for (int i = 0; i < N; ++i) pack.item[i] = from[i];
}

// Loads pack p from `from + p * step` wherever p * step < limit.
template <typename T, int N, int P, typename Pointer, typename I>
inline void load_packs(thread Pack<T, N> (&packs)[P], Pointer from, I step, I limit) {
  UNROLL
  for (int p = 0; p < P; ++p) {
    if (p * step < limit) load(packs[p], from + p * step);
  }
}

template <typename T, int N, typename Pointer>
inline void gather(thread Pack<T, N>& pack, Pointer from, int64_t stride) {
  UNROLL
  for (int i = 0; i < N; ++i) pack.item[i] = from[i * stride];
}

// Rounds N values to T and stores them. `to` is a multiple of N elements into an output.
template <typename T, typename U, int N>
inline void store(device T* to, thread const U (&values)[N]) {
  UNROLL
  for (int i = 0; i < N; ++i) to[i] = T(values[i]);
}

// Copies N elements out of threadgroup memory, unchanged. Both addresses are multiples of N elements.
template <int N, typename T>
inline void copy_pack(device T* to, threadgroup const T* from) {
  UNROLL
  for (int i = 0; i < N; ++i) to[i] = from[i];
}

// Starts to copy the packs that load_packs would read into threadgroup memory, where they take
// 16 bytes each and lie `pitch` words apart. `packs` is scratch space.
template <typename T, int N, int P, typename Pointer, typename I>
inline void start_copies(thread Pack<T, N> (&packs)[P], threadgroup uint* to, int pitch, Pointer from, I step,
                         I limit) {
  for (int p = 0; p < P && p * step < limit; ++p) {
    for (int i = 0; i < N; ++i) reinterpret_cast<threadgroup T*>(to + p * pitch)[i] = from[p * step + i];
  }
}

// Closes a batch of copies. Metal's copies are synchronous, so there is nothing to do.
inline void commit_copies() {}

// Waits for all of this thread's batches but the `pending` newest.
inline void wait_for_copies(int pending) {}

template <typename T, int N>
inline void load_copied(thread Pack<T, N>& pack, threadgroup uint* from) {
  load(pack, reinterpret_cast<threadgroup T*>(from));
}

// Says that `count` elements will soon be read.
template <typename Pointer>
inline void prefetch(Pointer from, int count) {}

// a * b, never fused into a later addition. Safe math contracts only within a statement.
inline float rounded_product(float a, float b) { return a * b; }

// These three are within a few ULP, by the fastest means that the GPU has for that.
inline float fast_exp2(float x) { return precise::exp2(x); }
inline float fast_log2(float x) { return precise::log2(x); }
inline float fast_reciprocal(float x) { return 1.0f / x; }

}  // namespace ops
