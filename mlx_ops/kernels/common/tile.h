// A tile is the part of an array that one thread holds in registers: PACKS packs of WIDTH elements.
#pragma once

#include "arguments.h"

namespace ops {

// In every load, pack p starts `p * step` elements on, and is left out unless p * step < limit.
template <typename T, int WIDTH, int PACKS>
struct Tile {
  enum { CACHE_PACKS = PACKS };  // the packs that it takes in threadgroup memory

  Pack<T, WIDTH> packs[PACKS];

  // The result may already be a float, which saves CUDA a conversion.
  inline auto at(int p, int i) const thread { return element(packs[p], i); }

  template <typename Pointer, typename I>
  inline void load(Pointer from, I step, I limit) thread {
    load_packs(packs, from, step, limit);
  }

  // Loads elements that lie `stride` apart in memory.
  template <typename Pointer, typename I>
  inline void load(Pointer from, int64_t stride, I step, I limit) thread {
    if (stride == 1) {
      load_packs(packs, from, step, limit);
      return;
    }
    UNROLL
    for (int p = 0; p < PACKS; ++p) {
      if (p * step < limit) gather(packs[p], from + p * step * stride, stride);
    }
  }

  template <typename Pointer, typename I>
  inline void start_caching(threadgroup uint* cache, int pitch, Pointer from, I step, I limit) thread {
    start_copies(packs, cache, pitch, from, step, limit);
  }

  template <typename I>
  inline void load_cached(threadgroup uint* cache, int pitch, I step, I limit) thread {
    UNROLL
    for (int p = 0; p < PACKS; ++p) {
      if (p * step < limit) load_copied(packs[p], cache + p * pitch);
    }
  }
};

template <int WIDTH, int PACKS>
struct Tile<Absent, WIDTH, PACKS> {
  enum { CACHE_PACKS = 0 };

  inline Absent at(int, int) const thread { return Absent(); }

  template <typename... Ignored>
  inline void load(Ignored...) thread {}

  template <typename... Ignored>
  inline void start_caching(Ignored...) thread {}

  template <typename... Ignored>
  inline void load_cached(Ignored...) thread {}
};

inline void prefetch(Absent, int) {}

}  // namespace ops
