// Metal's forms of the recurrence's products and of its inverse. They are loops, since Apple's compiler
// has crashed on large unrolled kernels, and a core has only 12 KB of instruction cache.
//
// A loop cannot index registers. So it works on the first of an array, and then moves the others up.
#pragma once

#include "../matrix/metal.h"
#include "chunk.h"

namespace ops {

// An element that does not exist reads the block's first instead, so there is no branch.
template <typename T, int WIDTH, bool TRANSPOSE, typename Block>
inline simdgroup_float8x8 fragment_at(DeviceTile<T, WIDTH, TRANSPOSE, Block> tile, int row, int column, Place place) {
  const Block block = tile.block;
  const int64_t down = TRANSPOSE ? block.column_stride : block.row_stride;
  const int64_t across = TRANSPOSE ? block.row_stride : block.column_stride;
  const int64_t of_lane = row_in_fragment(place) * down + lane_column(place) * across;
  const int64_t first = of_lane + (row * down + column * across);

  // A block's columns are a multiple of 8, so a fragment has all of its columns or none.
  const uint rows = (TRANSPOSE ? row : column) < block.columns ? uint(block.rows >> (TRANSPOSE ? column : row)) : 0;
  float pair[2];
  UNROLL
  for (int c = 0; c < 2; ++c) {
    const bool exists = rows >> (TRANSPOSE ? lane_column(place) + c : row_in_fragment(place)) & 1;
    const float value = float(block.base[exists ? first + c * across : 0]);
    pair[c] = exists ? value : 0.0f;
  }
  return as_matrix(pair[0], pair[1]);
}

// For a left operand in memory, the loop runs along the sum.
template <int N, typename Left, typename Right>
inline void add_each_term(thread Accumulator<N>& c, Left a, Right b, Place place) {
  NO_UNROLL
  for (int k = 0; k < Right::ROWS; k += 8) {
    const simdgroup_float8x8 left = fragment_at(a, 8 * place.simdgroup, k, place);
    UNROLL
    for (int i = 0; i < N / 8; ++i) accumulate(c.at[i][0], left, fragment_at(b, k, 8 * i, place));
  }
}

template <int N, typename T, int WIDTH, bool TRANSPOSE, typename Block, typename Right>
inline void multiply_add(thread Accumulator<N>& c, DeviceTile<T, WIDTH, TRANSPOSE, Block> a, Right b, Place place) {
  add_each_term(c, a, b, place);
}

template <int N, typename T, int ROWS, int COLUMNS, int THREADS, typename Right>
inline void multiply_add(thread Accumulator<N>& c, SharedTile<T, ROWS, COLUMNS, THREADS> a, Right b, Place place) {
  add_each_term(c, a, b, place);
}

template <int N, typename Tile, typename Right>
inline void multiply_add(thread Accumulator<N>& c, Transposed<Tile> a, Right b, Place place) {
  add_each_term(c, a, b, place);
}

// For a left operand in registers, the loop runs along the result, two fragments at a time.
template <int N, int K, typename Right>
inline void multiply_add(thread Accumulator<N>& c, Accumulator<K> a, Right b, Place place) {
  NO_UNROLL
  for (int column = 0; column < N; column += 16) {
    Accumulator<16> sums;
    EACH_ELEMENT(16, i, r, e) sums.at[i][r][e] = c.at[i][r][e];
    UNROLL
    for (int k = 0; k < K / 8; ++k) {
      UNROLL
      for (int i = 0; i < 2; ++i)
        accumulate(sums.at[i][0], left_fragment(a, k, place), fragment_at(b, 8 * k, column + 8 * i, place));
    }
    EACH_ELEMENT(N - 16, i, r, e) c.at[i][r][e] = c.at[i + 2][r][e];
    EACH_ELEMENT(16, i, r, e) c.at[N / 8 - 2 + i][r][e] = sums.at[i][r][e];
  }
}

// Four adjacent lanes share a column of T, and each holds every fourth of the rows that are not finished.
template <typename T>
inline void invert(threadgroup uint* memory, float beta, device T* to, Place place) {
  enum { HELD = CHUNK_TOKENS / 4 };
  threadgroup float* system = reinterpret_cast<threadgroup float*>(memory);
  if (place.index() < CHUNK_TOKENS) system[place.index() * (SYSTEM_PITCH + 1)] = beta;
  threadgroup_barrier(mem_flags::mem_threadgroup);

  const int column = place.index() / 4, own = place.lane % 4;
  float x[HELD];
  UNROLL
  for (int i = 0; i < HELD; ++i) x[i] = 4 * i + own == column ? system[column * (SYSTEM_PITCH + 1)] : 0.0f;
  NO_UNROLL
  for (int first = 0; first < CHUNK_TOKENS; first += 4) {
    threadgroup const float* line = system + ((first + own) * SYSTEM_PITCH + first);
    float finished[4];
    UNROLL
    for (int j = 0; j < 4; ++j) {
      finished[j] = simd_shuffle(x[0], ushort(place.lane - own + j));
      if (own > j) x[0] -= line[j] * finished[j];
    }
    to[(first + own) * CHUNK_TOKENS + column] = T(x[0]);
    UNROLL
    for (int i = 1; i < HELD; ++i) {
      x[i - 1] = x[i];
      if (first + 4 * i >= CHUNK_TOKENS) continue;
      UNROLL
      for (int j = 0; j < 4; ++j) x[i - 1] -= line[4 * i * SYSTEM_PITCH + j] * finished[j];
    }
  }
}

}  // namespace ops
