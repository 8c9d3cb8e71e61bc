// Divides a product, or one product for each group of rows, among threadgroups.
//
// Each takes one tile of C::ROWS x C::WIDTH of a result of args.rows x args.columns. Group g has the
// rows from args.offsets[g] to args.offsets[g + 1]. Neighbouring threadgroups take the same rows, and
// so find them in the cache.
#pragma once

#include "../matrix/gemm.h"

namespace ops {

struct Work {
  int group;               // It picks the matrix, in an array that has one for each group.
  int result;              // It picks the result, in an array that has several.
  int first_row, end_row;  // There is nothing to do unless the first is before the end.
  int first_column, column_tile;
  int start, end;  // The part of the sum to make, which may reach past its last term.

  inline int blocks(int depth, int block) const thread {
    const int terms = minimum(end, depth) - start;
    return terms > 0 ? ceil_div(terms, block) : 0;
  }
};

template <typename C, typename Args>
inline Work first_work(thread const Args& args, Place place, thread int& rest) {
  const int tiles = ceil_div(int(args.columns), C::WIDTH);
  rest = quotient(int(place.group()), tiles);
  const int tile = place.group() - rest * tiles;
  return {0, 0, 0, int(args.rows), tile * C::WIDTH, tile, 0, 0x7fffffff};
}

// The work is one of args.results partial results, each of which sums args.span terms.
struct SplitSum {
  template <typename C, typename Args>
  static inline Work work(thread const Args& args, Place place) {
    int rest;
    Work work = first_work<C>(args, place, rest);
    const int tiles = ceil_div(work.end_row, C::ROWS);
    work.result = quotient(rest, tiles);
    work.first_row = work.end_row;
    if (work.result >= args.results) return work;
    work.first_row = (rest - work.result * tiles) * C::ROWS;
    work.start = work.result * int(args.span), work.end = work.start + int(args.span);
    return work;
  }
};

// Each group has a result of its own, which sums over that group's rows.
struct SumOverGroup {
  template <typename C, typename Args>
  static inline Work work(thread const Args& args, Place place) {
    Work work = SplitSum::work<C>(args, place);
    if (work.result < args.results) work.start = args.offsets[work.result], work.end = args.offsets[work.result + 1];
    return work;
  }
};

// The work is some rows of one group, times that group's matrices. Group g's tiles are numbered from
// offsets[g] / ROWS + g on, which leaves room for all of them without a sum over the groups before.
struct RowsOfGroup {
  template <typename C, typename Args>
  static inline Work work(thread const Args& args, Place place) {
    int tile;
    Work work = first_work<C>(args, place, tile);
    float started = 0.0f;
    for (int g = place.lane; g < args.groups; g += 32)
      started += float(quotient(args.offsets[g], int(C::ROWS)) + g <= tile);
    work.group = same_in_all_lanes(int(simd_sum(started))) - 1;
    const int begin = args.offsets[work.group];
    work.first_row = begin + (tile - quotient(begin, int(C::ROWS)) - work.group) * C::ROWS;
    work.end_row = args.offsets[work.group + 1];
    return work;
  }
};

// Matrix number `index` of an array of row-major matrices.
template <typename Pointer>
inline DeviceMatrix<Pointer, 1, ANY_WIDTH> matrix_at(Pointer array, int index, int rows, int columns) {
  return row_major(array + int64_t(index) * rows * columns, rows, columns);
}

}  // namespace ops
