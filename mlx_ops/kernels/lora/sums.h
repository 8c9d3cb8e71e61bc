// The sums that adapters need besides their matrix products.
#pragma once

#include "../common/tile.h"

namespace ops {

// given.out = the sum of given.splits partials of given.size floats. They lie given.step floats apart in
// given.partials, from given.offset on. With WIDE a thread takes 4 floats, and the size is a multiple of that.
template <bool WIDE, typename Given>
inline void sum_one(Given given, Place place) {
  enum { BATCH = 8 };
  const int64_t index = (int64_t(place.x) * place.width + place.index()) * (WIDE ? 4 : 1), step = given.step;
  if (index >= given.size) return;
  float sums[4] = {};
  for (int first = 0; first < given.splits; first += BATCH) {
    const auto from = given.partials + (first * step + given.offset + index);
    Tile<float, 4, BATCH> tile = {};
    if (WIDE) tile.load(from, step, (given.splits - first) * step);
    UNROLL
    for (int k = 0; k < BATCH; ++k) {
      if (!WIDE) sums[0] += first + k < given.splits ? from[k * step] : 0.0f;
      UNROLL
      for (int i = 0; i < 4 * WIDE; ++i) sums[i] += tile.at(k, i);
    }
  }
  if (WIDE) store(given.out + index, sums);
  else given.out[index] = sums[0];
}

// Makes several such sums in one launch. Each has its own line of the grid.
template <bool WIDE, int LINE = 0>
inline void sum_partials(Place) {}
template <bool WIDE, int LINE = 0, typename First, typename... Rest>
inline void sum_partials(Place place, First first, Rest... rest) {
  if (place.split_group() == LINE) sum_one<WIDE>(first, place);
  else sum_partials<WIDE, LINE + 1>(place, rest...);
}

// partials[split] = the sum of x * y over args.span rows. A thread takes WIDTH columns, and their
// number is a multiple of that unless WIDTH is 1.
template <typename T, int WIDTH, typename Args>
inline void sum_columns(thread const Args& args, Place place) {
  enum { BATCH = 4 };
  const int64_t split = place.split_group(), column = (place.x * place.width + place.index()) * WIDTH;
  const int64_t first = split * args.span, end = minimum(first + args.span, args.rows);
  if (first >= end || column >= args.columns) return;
  float sums[WIDTH] = {};
  for (int64_t row = first; row < end; row += BATCH) {
    const int64_t at = row * args.columns + column, limit = (end - row) * args.columns;
    Tile<T, 16 / sizeof(T), BATCH> x, y;
    if (WIDTH > 1) x.load(args.x + at, args.columns, limit), y.load(args.y + at, args.columns, limit);
    UNROLL
    for (int p = 0; p < BATCH; ++p) {
      if (row + p >= end) continue;
      if (WIDTH == 1) {
        sums[0] += float(args.x[at + p * args.columns]) * float(args.y[at + p * args.columns]);
        continue;
      }
      UNROLL
      for (int i = 0; i < WIDTH; ++i) sums[i] += float(x.at(p, i)) * float(y.at(p, i));
    }
  }
  UNROLL
  for (int i = 0; i < WIDTH; ++i) args.partials[split * args.columns + column + i] = sums[i];
}

}  // namespace ops
