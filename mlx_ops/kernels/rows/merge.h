// Merges the accumulators of the threads that share a row.
#pragma once

#include "../common/arguments.h"

namespace ops {

struct AllLanes {
  inline float max(float x) const thread { return simd_max(x); }
  inline float sum(float x) const thread { return simd_sum(x); }
};

// The lanes whose numbers differ only in the bits from `low` up to, but not including, `high`.
// Both are powers of two.
struct SomeLanes {
  int low, high;

  inline float max(float x) const thread {
    UNROLL
    for (int bit = 1; bit < 32; bit *= 2) {
      if (bit >= low && bit < high) x = fmax(x, simd_shuffle_xor(x, ushort(bit)));
    }
    return x;
  }

  inline float sum(float x) const thread {
    UNROLL
    for (int bit = 1; bit < 32; bit *= 2) {
      if (bit >= low && bit < high) x += simd_shuffle_xor(x, ushort(bit));
    }
    return x;
  }
};

// An accumulator is a struct of floats. In memory it is an entry in an array of partials.
template <typename Accumulator>
struct Partials {
  enum { FLOATS = sizeof(Accumulator) / sizeof(float) };

  template <typename Pointer, typename I>
  static inline void store(Pointer partials, I index, Accumulator accumulator) {
    UNROLL
    for (int k = 0; k < FLOATS; ++k) {
      partials[index * FLOATS + k] = reinterpret_cast<thread float*>(&accumulator)[k];
    }
  }

  template <typename Pointer, typename I>
  static inline Accumulator load(Pointer partials, I index) {
    Accumulator accumulator;
    UNROLL
    for (int k = 0; k < FLOATS; ++k) {
      reinterpret_cast<thread float*>(&accumulator)[k] = partials[index * FLOATS + k];
    }
    return accumulator;
  }
};

// Gives every thread the accumulator of the whole threadgroup. `partials` has room for 32.
template <typename Accumulator>
inline void merge_threadgroup(thread Accumulator& accumulator, Place place, threadgroup float* partials) {
  accumulator.merge(AllLanes());
  if (place.lane == 0) Partials<Accumulator>::store(partials, place.simdgroup, accumulator);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  accumulator = Accumulator();
  if (place.lane < place.width / 32) accumulator = Partials<Accumulator>::load(partials, place.lane);
  accumulator.merge(AllLanes());
}

}  // namespace ops
