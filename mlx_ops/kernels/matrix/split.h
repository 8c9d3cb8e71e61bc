// The loader for a float matrix that is multiplied on the units for bfloat16.
//
// A float is the sum of a high and a low part in bfloat16, to 16 bits. The tile holds the block COPIES
// times, side by side or one below the other. Copy number LOW holds the low parts, and the others the
// high ones. Then a plain product of tiles does the rest:
//
//   x * w    is  x * [high | low], with the two halves of the result added
//   v * w    is  [v.high | v.low | v.high] * [w.high; w.high; w.low]
//
// Where tiles can hold floats, there is one copy.
#pragma once

#include "loaders.h"

namespace ops {

// The nearest bfloat16. CUDA's own conversion of a single float is much slower than this.
inline float high_part(float x) { return as_type<float>((as_type<uint>(x) + 0x8000u) & 0xffff0000u); }

// COUNT row-major matrices of one shape, concatenated along the columns. If there are several, `width` is a
// multiple of 8. With SUMS, each matrix is the sum of `splits` partials, which lie `step` floats apart.
template <int COUNT, bool IS_SUM, typename Pointer>
struct Concatenated {
  enum { SUMS = IS_SUM };
  int rows, width, splits;
  int64_t step;
  Pointer bases[COUNT];

  inline int columns() const thread { return COUNT * width; }

  inline bool is_aligned() const thread {
    bool aligned = true;
    UNROLL
    for (int k = 0; k < COUNT; ++k) aligned = aligned && allows_wide_loads<16>(row_major(bases[k], rows, width));
    return aligned;
  }

  inline Pointer at(int row, int column) const thread {
    Pointer base = bases[0];
    int inside = column;
    UNROLL
    for (int k = 1; k < COUNT; ++k) {
      if (column >= k * width) base = bases[k], inside = column - k * width;
    }
    return base + (int64_t(row) * width + inside);
  }
};

template <int COUNT, bool SUMS, typename Pointer, int GIVEN>
inline Concatenated<COUNT, SUMS, Pointer> concatenated(thread const Pointer (&bases)[GIVEN], int rows, int width,
                                                       int splits, int64_t step) {
  Concatenated<COUNT, SUMS, Pointer> matrices = {rows, width, splits, step};
  UNROLL
  for (int k = 0; k < COUNT; ++k) matrices.bases[k] = bases[k];
  return matrices;
}

template <int COUNT, int LOW_COPY, bool SIDE_BY_SIDE, typename Matrix>
struct SplitMatrix {
  enum { COPIES = COUNT, LOW = LOW_COPY, IN_A_ROW = SIDE_BY_SIDE, SUMS = Matrix::SUMS };
  Matrix floats;
  float scale;  // It multiplies every element.
};

template <int COPIES, int LOW, bool IN_A_ROW, typename Matrix>
inline SplitMatrix<COPIES, LOW, IN_A_ROW, Matrix> split(Matrix floats, float scale) {
  return {floats, scale};
}

// A loader as in loaders.h, for concatenated matrices. A block may also start before the matrix does.
template <typename Tiles, typename Matrix>
struct SplittingLoader {
  typedef typename Tiles::Tile Tile;
  enum { THROUGH_REGISTERS = true, STAGGERED = false, CHUNK = Tile::CHUNK };
  enum { ROWS = Tile::ROWS / (Matrix::IN_A_ROW ? 1 : Matrix::COPIES) };
  enum { COLUMNS = Tile::COLUMNS / (Matrix::IN_A_ROW ? Matrix::COPIES : 1) };
  enum {
    ROW_CHUNKS = COLUMNS / CHUNK,
    CHUNKS = ROWS * ROW_CHUNKS,
    PASSES = (CHUNKS + Tile::THREADS - 1) / Tile::THREADS
  };
  Tiles tiles;
  Matrix matrix;
  Walk walk;
  float values[PASSES][CHUNK];

  inline void fetch(int block, Place place) thread {
    const auto from = matrix.floats;
    if ((from.width | walk.first_column) % CHUNK == 0 && from.is_aligned()) fetch(true, block, place);
    else fetch(false, block, place);
  }

  inline void fetch(bool wide, int block, Place place) thread {
    const auto from = matrix.floats;
    UNROLL
    for (int pass = 0; pass < PASSES; ++pass) {
      const uint index = pass * Tile::THREADS + place.index();
      const int row = walk.row(block) + index / ROW_CHUNKS, column = walk.column(block) + index % ROW_CHUNKS * CHUNK;
      const uint columns = index < CHUNKS && uint(row) < uint(from.rows) ? from.columns() : 0;
      const auto line = from.at(row, column);
      read(values[pass], wide, line, column, columns);
      if (Matrix::SUMS) add_partials(values[pass], wide, line, column, columns);
    }
  }

  // Reads a chunk that starts at `column`. What lies outside the first `columns` is zero.
  template <typename Pointer>
  static inline void read(thread float (&chunk)[CHUNK], bool wide, Pointer line, int column, uint columns) {
    UNROLL
    for (int i = 0; i < CHUNK; i += 4) {
      Pack<float, 4> four = {};
      if (wide && uint(column) < columns) load_wide(four, line + i);
      UNROLL
      for (int j = 0; j < 4; ++j)
        chunk[i + j] = wide ? element(four, j) : uint(column + i + j) < columns ? line[i + j] : 0.0f;
    }
  }

  // Adds all partials but the first, in order. The loads of a batch are in flight together.
  template <typename Pointer>
  inline void add_partials(thread float (&sum)[CHUNK], bool wide, Pointer line, int column, uint columns) const thread {
    enum { BATCH = 4 };
    const auto from = matrix.floats;
    NO_UNROLL
    for (int first = 1; first < from.splits; first += BATCH) {
      float partials[BATCH][CHUNK];
      UNROLL
      for (int k = 0; k < BATCH; ++k)
        read(partials[k], wide, line + (first + k) * from.step, column, first + k < from.splits ? columns : 0);
      UNROLL
      for (int k = 0; k < BATCH; ++k) {
        UNROLL
        for (int i = 0; i < CHUNK; ++i) sum[i] += partials[k][i];
      }
    }
  }

  inline void write(int, int stage, Place place) const thread {
    const Tile tile = tiles.at(stage);
    UNROLL
    for (int pass = 0; pass < PASSES; ++pass) {
      const uint index = pass * Tile::THREADS + place.index();
      if (index >= CHUNKS) continue;
      float high[CHUNK], low[CHUNK];
      UNROLL
      for (int i = 0; i < CHUNK; ++i) {
        const float whole = matrix.scale * values[pass][i];
        high[i] = Matrix::COPIES > 1 ? high_part(whole) : whole, low[i] = whole - high[i];
      }
      UNROLL
      for (int copy = 0; copy < Matrix::COPIES; ++copy) {
        const int row = index / ROW_CHUNKS + (Matrix::IN_A_ROW ? 0 : copy * ROWS);
        const int column = index % ROW_CHUNKS * CHUNK + (Matrix::IN_A_ROW ? copy * COLUMNS : 0);
        if (copy == Matrix::LOW) tile.store_chunk(row, column, low);
        else tile.store_chunk(row, column, high);
      }
    }
  }
};

// Fragment i of the first N columns of a result, plus that of its next N if it has as many.
template <int N, typename Result>
inline Accumulator<8> joined_fragment(thread const Result& result, int i) {
  Accumulator<8> sum;
  EACH_ELEMENT(8, only, r, c) {
    sum.at[only][r][c] = result.at[i][r][c];
    if (Result::COLUMNS > N) sum.at[only][r][c] += result.at[(Result::COLUMNS - N) / 8 + i][r][c];
  }
  return sum;
}

}  // namespace ops
