// An operand that is read straight from device memory, for a kernel whose tiles would not fit into
// threadgroup memory. The products of metal.h and cuda/tf32.h take it wherever they take a SharedTile.
#pragma once

#include "matrix.h"

namespace ops {

// BLOCK_ROWS rows of a matrix with any strides. Row r is zero unless bit r of `rows` is set, and
// the columns from `columns` on are zero. Neither is read.
enum { BLOCK_ROWS = 64 };

template <typename Pointer>
struct RowBlock {
  Pointer base;
  int64_t row_stride, column_stride;
  uint64_t rows;
  int columns;

  inline float at(int row, int column) const thread {
    return (rows >> row & 1) && column < columns ? float(base[row * row_stride + column * column_stride]) : 0.0f;
  }

  inline RowBlock from_column(int first) const thread {
    return {base + first * column_stride, row_stride, column_stride, rows, columns - first};
  }
};

// The bits of the first `count` rows, which must be at least one.
inline uint64_t first_rows(int count) { return ~uint64_t(0) >> (BLOCK_ROWS - minimum(count, int(BLOCK_ROWS))); }

template <typename Pointer>
inline RowBlock<Pointer> row_block(Pointer base, int rows, int columns) {
  return {base, columns, 1, first_rows(rows), columns};
}

// The first WIDTH columns of a block, or with TRANSPOSE their transpose.
template <typename T, int WIDTH, bool TRANSPOSE, typename Block>
struct DeviceTile {
  typedef T Element;
  enum { ROWS = TRANSPOSE ? WIDTH : int(BLOCK_ROWS), COLUMNS = TRANSPOSE ? int(BLOCK_ROWS) : WIDTH };
  Block block;

  inline void load_pair(int row, int column, thread float (&values)[2]) const thread {
    UNROLL
    for (int i = 0; i < 2; ++i) values[i] = TRANSPOSE ? block.at(column + i, row) : block.at(row, column + i);
  }
};

template <typename T, int WIDTH, bool TRANSPOSE, typename Block>
inline DeviceTile<T, WIDTH, !TRANSPOSE, Block> transposed(DeviceTile<T, WIDTH, TRANSPOSE, Block> tile) {
  return {tile.block};
}

}  // namespace ops
