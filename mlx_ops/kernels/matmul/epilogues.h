// An epilogue turns a threadgroup's accumulator into results. It has
//
//   load(args, work, place, memory)       starts to load the tiles that it will read
//   finish(c, args, work, place, memory)  writes the results, once those tiles have arrived
#pragma once

#include "../matrix/store.h"
#include "work.h"

namespace ops {

// One tile of the threadgroup's part of arrays that have the result's shape and the type C::T.
template <typename C>
struct ResultTile {
  typedef SharedTile<typename C::T, C::ROWS, C::WIDTH, C::THREADS> Tile;
  Tile tile;
  Work work;
  int columns;
  Place place;

  template <typename Pointer>
  inline void load(Pointer from) const thread {
    tile.start_load(row_major(from, work.end_row, columns), work.first_row, work.first_column, place);
  }

  template <typename Pointer>
  inline void store(Pointer to) const thread {
    store_tile(tile, row_major(to, work.end_row, columns), work.first_row, work.first_column, place);
  }

  // These take the lane's pair of elements `at[i][r]`. `loaded` is the array that was given to load().
  template <typename Pointer>
  inline void add_to(thread float (&pair)[2], int i, int r, Pointer loaded) const thread {
    float held[2];
    tile.load_pair(lane_row(place) + 8 * r, lane_column(place) + 8 * i, held);
    pair[0] += held[0], pair[1] += held[1];
  }

  inline void put(thread const float (&pair)[2], int i, int r) const thread {
    tile.store_pair(lane_row(place) + 8 * r, lane_column(place) + 8 * i, pair);
  }

  inline void load(Absent) const thread {}
  inline void store(Absent) const thread {}
  inline void add_to(thread float (&)[2], int, int, Absent) const thread {}
};

template <typename C, typename Args>
inline ResultTile<C> result_tile(int number, thread const Args& args, Work work, Place place,
                                 threadgroup uint* memory) {
  return {{memory + number * ResultTile<C>::Tile::WORDS}, work, int(args.columns), place};
}

template <typename C, typename Pointer, typename Args>
inline void load_result_tile(int number, Pointer from, thread const Args& args, Work work, Place place,
                             threadgroup uint* memory) {
  const auto tile = result_tile<C>(number, args, work, place, memory);
  tile.load(from);
}

// The sum of a value over the four lanes that share a row.
inline float sum_over_row(float value) {
  value += simd_shuffle_xor(value, 1);
  return value + simd_shuffle_xor(value, ROW_PARTNER);
}

template <typename Pointer>
inline float column_factor(Pointer factors, int column) {
  return factors[column];
}
inline float column_factor(Absent, int) { return 1.0f; }

// out = (addend + c) * factors, in the type C::T. The addend and the columns' factors may be absent.
template <typename C>
struct AddAndRound {
  template <typename Args>
  static inline void load(thread const Args& args, Work work, Place place, threadgroup uint* memory) {
    load_result_tile<C>(0, args.addend, args, work, place, memory);
  }

  template <typename Args>
  static inline void finish(thread Accumulator<C::WIDTH>& c, thread const Args& args, Work work, Place place,
                            threadgroup uint* memory) {
    const auto out = result_tile<C>(0, args, work, place, memory);
    UNROLL
    for (int i = 0; i < C::WIDTH / 8; ++i) {
      const int column = work.first_column + lane_column(place) + 8 * i;
      UNROLL
      for (int r = 0; r < LANE_ROWS; ++r) {
        out.add_to(c.at[i][r], i, r, args.addend);
        UNROLL
        for (int k = 0; k < 2; ++k) c.at[i][r][k] *= column_factor(args.factors, minimum(column + k, out.columns - 1));
        out.put(c.at[i][r], i, r);
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    out.store(args.out);
  }
};

// out = c, or with C::TRANSPOSE its transpose. It suits results that are small beside their work.
// Each args.matrix_columns columns make a matrix of their own. If there are several, that is a multiple of 8.
template <typename C>
struct StoreFragments {
  template <typename Args>
  static inline void load(thread const Args&, Work, Place, threadgroup uint*) {}

  template <typename Result, typename Args>
  static inline void finish(thread Result& c, thread const Args& args, Work work, Place place, threadgroup uint*) {
    const int width = args.matrix_columns;
    const int64_t row_stride = C::TRANSPOSE ? 1 : width, column_stride = C::TRANSPOSE ? args.rows : 1;
    UNROLL
    for (int i = 0; i < C::WIDTH / 8; ++i) {
      const int column = work.first_column + 8 * i, inside = column - quotient(column, width) * width;
      if (column >= args.columns) continue;
      auto corner = args.out + ((work.result * args.columns + column - inside) * args.rows + inside * column_stride);
      const DeviceMatrix<decltype(corner + 0), 1, ANY_WIDTH> out = {corner, work.end_row,  row_stride,
                                                                    0,      column_stride, width - inside};
      const Accumulator<8> fragment_sum = joined_fragment<C::WIDTH>(c, i);
      store_fragments(fragment_sum, out, work.first_row, place);
    }
  }
};

// out[column tile][row] = the sum of the squares of addend + c in that part of the row.
template <typename C>
struct SumSquares {
  template <typename Args>
  static inline void load(thread const Args& args, Work work, Place place, threadgroup uint* memory) {
    AddAndRound<C>::load(args, work, place, memory);
  }

  template <typename Args>
  static inline void finish(thread Accumulator<C::WIDTH>& c, thread const Args& args, Work work, Place place,
                            threadgroup uint* memory) {
    const auto addend = result_tile<C>(0, args, work, place, memory);
    UNROLL
    for (int r = 0; r < LANE_ROWS; ++r) {
      float sum = 0.0f;
      UNROLL
      for (int i = 0; i < C::WIDTH / 8; ++i) {
        addend.add_to(c.at[i][r], i, r, args.addend);
        sum += c.at[i][r][0] * c.at[i][r][0] + c.at[i][r][1] * c.at[i][r][1];
      }
      sum = sum_over_row(sum);
      const int row = work.first_row + lane_row(place) + 8 * r;
      if (lane_column(place) == 0 && row < work.end_row) args.out[work.column_tile * args.rows + row] = sum;
    }
  }
};

}  // namespace ops
