// What the kernels for wide heads share. They take a head in slices of C::DEPTH features, and make
// C::OUT_COLUMNS features of a result, so that neither registers nor threadgroup memory grow with its size.
//
// They serve heads of over 256 features on CUDA. On Metal they serve any head of which a thread would otherwise hold 96
// words of fragments or more.
#pragma once

#include "../../matrix/ring.h"
#include "../unseen.h"

namespace ops {

// A slice of a tile's rows and of a block's, whose product adds to the block's scores.
template <typename C>
struct SlicePair {
  typedef SharedTile<typename C::T, C::ROWS, C::DEPTH, C::THREADS> OfRows;
  typedef SharedTile<typename C::T, C::BLOCK, C::DEPTH, C::THREADS> OfColumns;
  enum { WORDS = OfRows::WORDS + OfColumns::WORDS };

  template <typename Rows, typename Columns>
  static inline void load(threadgroup uint* memory, Rows rows, Columns columns, Problem<C> problem, int block,
                          int slice, Place place) {
    load_tile(OfRows{memory}, rows, problem.first_row(), slice * C::DEPTH, place);
    load_tile(OfColumns{memory + OfRows::WORDS}, columns, block * C::BLOCK, slice * C::DEPTH, place);
  }

  // Sums the products of the ring's next `count` items.
  template <typename Ring>
  static inline void multiply_all(thread Accumulator<C::BLOCK>& sum, thread Ring& ring, int count, bool wanted,
                                  Place place) {
    sum.clear(), finish_products(sum);
    NO_UNROLL
    for (int slice = 0; slice < count; ++slice) {
      threadgroup uint* memory = ring.wait();
      if (wanted) multiply_add(sum, OfRows{memory}, transposed(OfColumns{memory + OfRows::WORDS}), place);
      ring.advance(sum);
    }
    finish_products(sum);
  }
};

// Counts through the STEPS items of each block that a tile visits.
template <int STEPS, typename Blocks>
struct Steps {
  Blocks blocks;
  int block, step;

  inline void begin() thread { block = blocks.from(blocks.span.begin).index, step = 0; }
  inline bool exists() const thread { return block < blocks.span.end; }

  inline void advance() thread {
    if (++step == STEPS) block = blocks.from(block + 1).index, step = 0;
  }
};

// The keys or the values of a call, which may be quantized.
template <int SIZE, typename C, typename Pointer, typename Strides>
inline auto cached(Problem<C> p, Pointer array, Strides strides, Absent, Absent, Absent, Absent) {
  return key_input<SIZE>(p, array, strides);
}

template <int SIZE, typename C, typename Codes, typename Scales, typename Biases, typename Strides>
inline auto cached(Problem<C> p, Codes codes, Strides strides, Scales scales, Strides of_scales, Biases biases,
                   Strides of_biases) {
  return quantized<C::BITS, C::GROUP_SIZE>(key_input<1>(p, codes, strides), key_input<1>(p, scales, of_scales),
                                           key_input<1>(p, biases, of_biases), SIZE);
}

// The columns of a matrix from `first` on.
template <typename Pointer, int GROUP, int WIDTH>
inline DeviceMatrix<Pointer, GROUP, ANY_WIDTH> columns_from(DeviceMatrix<Pointer, GROUP, WIDTH> m, int first) {
  return {
      m.base + first * m.column_stride, m.rows, m.outer_stride, m.inner_stride, m.column_stride, m.columns() - first};
}

// Takes the threadgroup's share of a result's SIZE features off its number, and gives the first.
template <typename C, int SIZE>
inline int first_feature(thread uint& index) {
  enum { PARTS = (SIZE + C::OUT_COLUMNS - 1) / C::OUT_COLUMNS };
  const int part = index % PARTS;
  index /= PARTS;
  return part * C::OUT_COLUMNS;
}

}  // namespace ops
