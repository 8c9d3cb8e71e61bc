// The sums that adapters need besides their matrix products.
#pragma once

#include "../common/tile.h"

namespace ops {

// Sums args.splits partial results. Each is PARTS arrays of args.size floats, one for each output.
// A thread takes 4 adjacent ones if WIDE, for which args.size must be a multiple of 4.
template <bool WIDE, int PARTS, typename Output, typename Args>
inline void sum_partials(thread const Args& args, Place place, thread const Output (&outputs)[PARTS]) {
  enum { BATCH = 8 };
  const int64_t index = (int64_t(place.group()) * place.width + place.index()) * (WIDE ? 4 : 1);
  const int64_t step = PARTS * args.size;
  if (index >= args.size) return;
  UNROLL for (int part = 0; part < PARTS; ++part) {
    float sums[4] = {};
    for (int first = 0; first < args.splits; first += BATCH) {
      const auto from = args.partials + (first * step + part * args.size + index);
      Tile<float, 4, BATCH> tile = {};
      if (WIDE) tile.load(from, step, (args.splits - first) * step);
      UNROLL for (int k = 0; k < BATCH; ++k) {
        if (WIDE) UNROLL for (int i = 0; i < 4; ++i) sums[i] += tile.at(k, i);
        else sums[0] += first + k < args.splits ? from[k * step] : 0.0f;
      }
    }
    if (WIDE) store(outputs[part] + index, sums);
    else outputs[part][index] = sums[0];
  }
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
    UNROLL for (int p = 0; p < BATCH; ++p) {
      if (row + p >= end) continue;
      if (WIDTH == 1) sums[0] += float(args.x[at + p * args.columns]) * float(args.y[at + p * args.columns]);
      else UNROLL for (int i = 0; i < WIDTH; ++i) sums[i] += float(x.at(p, i)) * float(y.at(p, i));
    }
  }
  UNROLL for (int i = 0; i < WIDTH; ++i) args.partials[split * args.columns + column + i] = sums[i];
}

}  // namespace ops
