// The primitives that differ between backends, for Metal. cuda.h is their twin.

#define UNROLL _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("clang loop unroll(disable)")

namespace ops {

// N adjacent values of an array, as loaded.
template <typename T, int N>
struct Pack {
  T item[N];
};

template <typename T, int N>
inline T value(thread const Pack<T, N>& pack, int i) {
  return pack.item[i];
}

// Packed vectors need only their element's alignment, so any offset loads wide.
template <int N>
inline void load(thread Pack<float, N>& pack, device const float* from) {
  UNROLL for (int i = 0; i < N; i += 4) {
    const packed_float4 four = *reinterpret_cast<device const packed_float4*>(from + i);
    UNROLL for (int j = 0; j < 4; ++j) pack.item[i + j] = four[j];
  }
}

template <typename T, int N>
inline void load_halves(thread Pack<T, N>& pack, device const T* from) {
  UNROLL for (int i = 0; i < N; i += 4) {
    const packed_ushort4 four = *reinterpret_cast<device const packed_ushort4*>(from + i);
    UNROLL for (int j = 0; j < 4; ++j) pack.item[i + j] = as_type<T>(ushort(four[j]));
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

// Integers, bools, and the `constant` pointer of an input of under 8 elements.
template <typename T, int N, typename Pointer>
inline void load(thread Pack<T, N>& pack, Pointer from) {
  UNROLL for (int i = 0; i < N; ++i) pack.item[i] = from[i];
}

// Loads pack c from `from + c * step` wherever c * step < room.
template <typename T, int N, int C, typename Pointer, typename I>
inline void load_packs(thread Pack<T, N> (&packs)[C], Pointer from, I step, I room) {
  UNROLL for (int c = 0; c < C; ++c) {
    if (c * step < room) load(packs[c], from + c * step);
  }
}

template <typename T, int N, typename Pointer>
inline void gather(thread Pack<T, N>& pack, Pointer from, int64_t stride) {
  UNROLL for (int i = 0; i < N; ++i) pack.item[i] = from[i * stride];
}

// Rounds N values to T and stores them. `to` is a multiple of N elements into an output.
template <typename T, typename U, int N>
inline void store(device T* to, thread const U (&values)[N]) {
  UNROLL for (int i = 0; i < N; ++i) to[i] = T(values[i]);
}

// Starts to copy packs to 16-byte slots of threadgroup memory, `apart` words apart, by the
// rule of load_packs. A thread may unstash its own packs after await_stash.
template <typename T, int N, int C, typename Pointer, typename I>
inline void stash_packs(thread Pack<T, N> (&packs)[C], threadgroup uint* to, int apart, Pointer from, I step, I room) {
  for (int c = 0; c < C && c * step < room; ++c) {
    for (int i = 0; i < N; ++i) reinterpret_cast<threadgroup T*>(to + c * apart)[i] = from[c * step + i];
  }
}

inline void end_stash_batch() {}

// Waits for all of this thread's batches but the `later` newest.
inline void await_stash(int later) {}

template <typename T, int N>
inline void unstash(thread Pack<T, N>& pack, threadgroup uint* from) {
  load(pack, reinterpret_cast<threadgroup T*>(from));
}

// Says that `count` elements will soon be read.
template <typename Pointer>
inline void will_read(Pointer from, int count) {}

// a * b, never fused into a later addition. Safe math contracts only within a statement.
inline float rounded_product(float a, float b) { return a * b; }

inline float two_to(float x) { return precise::exp2(x); }

inline float log_two(float x) { return precise::log2(x); }

inline float inverse(float x) { return 1.0f / x; }

}  // namespace ops
