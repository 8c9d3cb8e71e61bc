// Matrix products on the matrix units: the types that all GPUs share.
//
// A threadgroup works on a tile of rows, and each simdgroup takes 8 * LANE_ROWS of them. The runtime
// puts metal.h, or one of the CUDA files of this folder, before the kernel. Each defines:
//
//   Accumulator<N>            the simdgroup's rows of a float matrix with N columns
//   ResidentTile              a left operand that is loaded once
//   SharedTile                a right operand, in threadgroup memory
//   wait_for_tiles()          a barrier, after which all loads that were started have arrived
//   multiply_transposed()     result = resident tile x transposed shared tile
//   multiply_add()            total += accumulator x shared tile
//   finish_products()         waits for the products, and must come before their results are used
//   lane_row(), lane_column() where the lane's first element is
//   INDEPENDENT_SIMDGROUPS    whether one may skip a product that the others make
//
// For loaders of their own, kernels also get allows_wide_loads(), load_wide(), and_or() and not_hoisted().
#pragma once

#include "../common/arguments.h"

// Visits a lane's elements of an Accumulator<N>. `at[i][r][c]` lies in row lane_row() + 8 * r
// and in column lane_column() + 8 * i + c.
#define EACH_ELEMENT(N, i, r, c)            \
  UNROLL for (int i = 0; i < (N) / 8; ++i)  \
  UNROLL for (int r = 0; r < LANE_ROWS; ++r) \
  UNROLL for (int c = 0; c < 2; ++c)

namespace ops {

// Of each 8 x 8 fragment, a lane holds two adjacent elements of one row.
template <int COLUMNS, int LANE_ROWS>
struct Fragments {
  float at[COLUMNS / 8][LANE_ROWS][2];

  inline void clear() thread {
    EACH_ELEMENT(COLUMNS, i, r, c) at[i][r][c] = 0.0f;
  }

  inline void scale_row(int r, float factor) thread {
    UNROLL for (int i = 0; i < COLUMNS / 8; ++i) at[i][r][0] *= factor, at[i][r][1] *= factor;
  }
};

// A matrix of WIDTH columns in device memory. Its rows come in groups of GROUP, and there is one
// stride between groups and another inside a group.
template <typename Pointer, int GROUP, int WIDTH>
struct DeviceMatrix {
  Pointer base;
  int rows;
  int64_t outer_stride, inner_stride, column_stride;

  // Any index past the end gives the last row.
  inline Pointer row(int index) const thread {
    const uint r = least(index, rows - 1);
    return base + (int64_t(r / GROUP) * outer_stride + int64_t(r % GROUP) * inner_stride);
  }
};

// Rounds an accumulator into a row-major matrix. `row` and `column` place the lane's first element.
template <int COLUMNS, int LANE_ROWS, typename T, int GROUP, int WIDTH>
inline void store_fragments(thread const Fragments<COLUMNS, LANE_ROWS>& from,
                            DeviceMatrix<device T*, GROUP, WIDTH> to, int row, int column) {
  UNROLL for (int r = 0; r < LANE_ROWS; ++r) {
    if (row + 8 * r >= to.rows) continue;
    device T* line = to.row(row + 8 * r);
    UNROLL for (int i = 0; i < COLUMNS / 8; ++i) {
      const int at = 8 * i + column;
      if (WIDTH % 2 == 0) {
        if (8 * i + 8 <= WIDTH || at < WIDTH) store(line + at, from.at[i][r]);
      } else {
        UNROLL for (int c = 0; c < 2; ++c) {
          if (at + c < WIDTH) line[at + c] = T(from.at[i][r][c]);
        }
      }
    }
  }
}

}  // namespace ops
