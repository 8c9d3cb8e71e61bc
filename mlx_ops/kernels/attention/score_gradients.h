// What the backward kernels share: a block's recomputed probabilities, and the scores' gradients.
#pragma once

#include "../matrix/store.h"
#include "softmax.h"
#include "unseen.h"

namespace ops {

enum Statistic { MAX, NORMALIZER, DELTA };

// The statistics of the lane's rows, where those are query rows.
struct RowStatistics {
  float values[LANE_ROWS][3];

  template <typename C, typename Args>
  inline void begin(thread const Args& args, thread const Mask<C>& mask) thread {
    const auto from = query_output<STATISTICS>(mask.problem, args.statistics);
    UNROLL for (int r = 0; r < LANE_ROWS; ++r) {
      UNROLL for (int i = 0; i < 3; ++i) values[r][i] = from.row(mask.row(r))[i];
    }
  }

  inline float get(Statistic which, int, int r, int) const thread { return values[r][which]; }
};

// The statistics of the lane's columns, where the rows are keys.
struct ColumnStatistics {
  threadgroup uint* first;

  inline float get(Statistic which, int i, int, int c) const thread {
    return as_type<float>(first[(8 * i + c) * STATISTICS + which]);
  }
};

// Waits for cotangent . value, if the kernel makes it, and subtracts delta.
template <typename C, typename Statistics>
inline void subtract_delta(thread Accumulator<C::BLOCK>& gradient, thread const Statistics& statistics) {
  if (!C::BY_KEYS || C::MAKES_DK) finish_products(gradient);
  EACH_ELEMENT(C::BLOCK, i, r, c) gradient.at[i][r][c] -= statistics.get(DELTA, i, r, c);
}

// On entry `p` holds query . key, and `gradient` is to hold cotangent . value. That product may still
// run while the probabilities are made, unless a cap's derivative must multiply it first. On return they
// hold the probabilities and the gradients of the scaled products or, with OF_MASK, of an additive mask.
template <bool OF_MASK, typename C, typename Args, typename Statistics>
inline void score_gradients(thread Accumulator<C::BLOCK>& p, thread Accumulator<C::BLOCK>& gradient,
                            thread const Args& args, thread const Mask<C>& mask, ScoreBlock block,
                            thread const Statistics& statistics) {
  const bool takes_cap = C::CAPPED && !OF_MASK;
  if (takes_cap) subtract_delta<C>(gradient, statistics), scale_and_cap<C>(p, gradient, args);
  else scale_and_cap<C>(p, args);
  mask.apply(p, args, block);
  EACH_ELEMENT(C::BLOCK, i, r, c) {
    p.at[i][r][c] = exponential<C>(p.at[i][r][c] - statistics.get(MAX, i, r, c)) * statistics.get(NORMALIZER, i, r, c);
  }
  if (!takes_cap) subtract_delta<C>(gradient, statistics);
  EACH_ELEMENT(C::BLOCK, i, r, c) gradient.at[i][r][c] *= p.at[i][r][c];
  if (C::MASKED || (C::SEGMENTS && block.mixed)) {  // A hidden NaN must not reach the gradient.
    EACH_ELEMENT(C::BLOCK, i, r, c) gradient.at[i][r][c] = p.at[i][r][c] == 0.0f ? 0.0f : gradient.at[i][r][c];
  }
}

}  // namespace ops
