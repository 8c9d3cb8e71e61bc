// The operations that chunk.h lists, without threadgroup memory. A chunk's keys and queries alone would
// fill Metal's 32 KB, so operands are read from device memory, through the cache.
#pragma once

#include "chunk.h"

namespace ops {

enum { STAGED = false };

template <typename C, int N>
struct Input {
  enum { WORDS = 0 };

  template <typename Block>
  static inline void start_load(threadgroup uint*, Block, Place) {}

  template <typename Block>
  static inline DeviceTile<typename C::T, N, false, Block> at(threadgroup uint*, Block block) {
    return {block};
  }
};

template <int N>
struct Floats {
  enum { WORDS = 0 };

  template <typename Pointer>
  static inline void start_load(threadgroup uint*, Pointer, Place) {}

  template <typename Pointer>
  static inline Pointer at(threadgroup uint*, Pointer floats) {
    return floats;
  }
};

inline void meet_helpers() {}
inline void see_loaded_tiles() {}

template <typename Tile>
inline void load_transposed(thread Accumulator<CHUNK_TOKENS>& to, Tile from, Place place) {
  EACH_ELEMENT(CHUNK_TOKENS, i, r, c)
    to.at[i][r][c] = from.block.at(8 * i + lane_column(place) + c, lane_row(place) + 8 * r);
}

template <typename C, typename Matrix>
inline void put_transposed(thread const Accumulator<CHUNK_TOKENS>& from, Matrix to, threadgroup uint*, Place place) {
  const Matrix transposed = {to.base, to.width, 1, 0, to.outer_stride, to.rows};
  store_fragments(from, transposed, 0, place);
}

template <typename C, int N, typename Matrix>
inline void put_rows(thread const Accumulator<N>& from, Matrix to, threadgroup uint*, Place place) {
  store_fragments(from, to, 0, place);
}

template <typename C, int N, typename Matrix>
inline void flush(Matrix, threadgroup uint*, Place) {}

}  // namespace ops
