// A small GEMM library for the matrix units.
//
// A threadgroup computes a tile of a product, and each simdgroup holds 8 * LANE_ROWS of its rows in
// an accumulator. A kernel starts with the file for its GPU and type: metal.h, cuda/wgmma.h,
// cuda/mma.h or cuda/tf32.h. Each defines:
//
//   Accumulator<N>             the simdgroup's rows of a float matrix with N columns
//   SharedTile                 an operand in threadgroup memory
//   ResidentTile               a left operand that is loaded once, and kept wherever suits the GPU
//   publish_tiles()            a barrier, after which products see what threads have stored in tiles
//   wait_for_tiles()           the same, once all loads that were started have arrived
//   multiply_add(c, a, b)      c += a x b
//   finish_products(c)         waits for the products, and must come before c is used
//   wait_for_batches<N>()      as wait_for_tiles(), but for all except the N last commit_copies()
//   finish_earlier_products()  waits for all products but the last. Any results given to it may then be used.
//   lane_row(), lane_column()  where the lane's first element of an accumulator is
//   INDEPENDENT_SIMDGROUPS     whether a simdgroup may skip a product that the others make
//
// The right operand is a SharedTile. The left one is a SharedTile, a ResidentTile or an Accumulator.
// On either side, a SharedTile may be transposed(). With metal.h and cuda/tf32.h the two may differ
// in type, and the product is as accurate as float32 arithmetic.
//
// Metal multiplies floats by simdgroup_matrix, and keeps a ResidentTile in registers, to leave its 32 KB for the other
// tiles. CUDA keeps it in threadgroup memory. Compute capability 9 has wgmma, other cards have mma.sync, and float32
// takes two or three TF32 products for each one. All give a lane two adjacent columns of a row, so masks and the online
// softmax need no second form.
//
// The other files of this folder are the same for every GPU:
//
//   device_matrix.h  describes matrices in device memory, plain or gathered
//   device_tile.h    makes operands of them, where shared tiles would not fit
//   loaders.h        copies their blocks into shared tiles
//   column_loader.h  does that with fewer instructions, for a walk down the rows
//   dequantize.h     does that for quantized matrices
//   split.h          does that for floats that must keep their precision on units for half types
//   pipeline.h       overlaps those loads with the products, in a loop that the kernel writes
//   ring.h           does that several items ahead, for items of different kinds
//   gemm.h           is the whole loop of a plain product, with any number of stages
//   store.h          writes accumulators back to device memory
#pragma once

#include "../common/arguments.h"

// Visits a lane's elements of an Accumulator<N>. `at[i][r][c]` lies in row lane_row() + 8 * r
// and in column lane_column() + 8 * i + c.
// clang-format off
#define EACH_ELEMENT(N, i, r, c)               \
  UNROLL for (int i = 0; i < (N) / 8; ++i)     \
    UNROLL for (int r = 0; r < LANE_ROWS; ++r) \
      UNROLL for (int c = 0; c < 2; ++c)
// clang-format on

namespace ops {

// Of each 8 x 8 fragment, a lane holds two adjacent elements of one row.
template <int N, int LANE_ROWS>
struct Fragments {
  typedef float Element;
  enum { COLUMNS = N };
  float at[N / 8][LANE_ROWS][2];

  inline void clear() thread {
    EACH_ELEMENT(N, i, r, c) at[i][r][c] = 0.0f;
  }

  inline void scale_row(int r, float factor) thread {
    UNROLL
    for (int i = 0; i < N / 8; ++i) at[i][r][0] *= factor, at[i][r][1] *= factor;
  }

  inline void scale(float factor) thread {
    UNROLL
    for (int r = 0; r < LANE_ROWS; ++r) scale_row(r, factor);
  }
};

// A view of a shared tile with its rows and columns swapped. Nothing is moved.
template <typename Tile>
struct Transposed {
  typedef typename Tile::Element Element;
  enum { ROWS = Tile::COLUMNS, COLUMNS = Tile::ROWS, THREADS = Tile::THREADS };
  Tile tile;
};

template <typename Tile>
inline Transposed<Tile> transposed(Tile tile) {
  return {tile};
}

template <typename Tile>
inline Tile transposed(Transposed<Tile> view) {
  return view.tile;
}

// View<TRANSPOSE>::of(tile) is the tile, or its transpose.
template <bool TRANSPOSE>
struct View {
  template <typename Tile>
  static inline Tile of(Tile tile) {
    return tile;
  }
};

template <>
struct View<true> {
  template <typename Tile>
  static inline Transposed<Tile> of(Tile tile) {
    return {tile};
  }
};

// c = a x b. cuda/wgmma.h has a form of its own, which need not clear c first.
template <typename Result, typename Left, typename Right>
inline void multiply(thread Result& c, Left a, Right b, Place place) {
  c.clear();
  multiply_add(c, a, b, place);
}

}  // namespace ops
