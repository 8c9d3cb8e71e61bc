// What the backward kernels share: a block's recomputed probabilities, and the scores' gradients.
#pragma once

#include "../../matrix/store.h"
#include "fused_scale.h"
#include "../softmax.h"
#include "../unseen.h"

namespace ops {

enum Statistic { MAX, NORMALIZER, DELTA, SHIFT };

// The statistics of the lane's rows, where those are query rows.
struct RowStatistics {
  float values[LANE_ROWS][STATISTICS];
  bool has_large;

  template <typename C, typename Args>
  inline void begin(thread const Args& args, thread const Mask<C>& mask) thread {
    const auto from = query_output<STATISTICS>(mask.problem, args.statistics);
    UNROLL
    for (int r = 0; r < LANE_ROWS; ++r) {
      UNROLL
      for (int i = 0; i < STATISTICS; ++i) values[r][i] = from.row(mask.row(r))[i];
    }
    has_large = simd_any(is_large(values[0][MAX]) || is_large(values[LANE_ROWS - 1][MAX]));
  }

  inline float get(Statistic which, int, int r, int) const thread { return values[r][which]; }
};

// The statistics of the lane's columns, where the rows are keys.
template <typename C>
struct ColumnStatistics {
  threadgroup uint* first;
  bool has_large;

  inline void begin(threadgroup uint* block, Place place) thread {
    first = block + lane_column(place), has_large = false;
    UNROLL
    for (int i = 0; i < C::BLOCK; i += 32) {
      has_large |= is_large(as_type<float>(block[minimum(i + place.lane, C::BLOCK - 1)]));
    }
    has_large = fuses_scale<C>() && simd_any(has_large);
  }

  inline float get(Statistic which, int i, int, int c) const thread {
    return as_type<float>(first[place_of_statistic<C>(which, 8 * i) + c]);
  }
};

// Turns the products of queries and keys into the logarithms of their probabilities.
template <int N, typename Statistics>
inline void fused_logarithms(thread Accumulator<N>& z, float scale, thread const Statistics& statistics) {
  if (!statistics.has_large) {
    EACH_ELEMENT(N, i, r, c) z.at[i][r][c] = fma(z.at[i][r][c], scale, -statistics.get(SHIFT, i, r, c));
    return;
  }
  EACH_ELEMENT(N, i, r, c) {
    const float max = statistics.get(MAX, i, r, c), shift = statistics.get(SHIFT, i, r, c), product = z.at[i][r][c];
    z.at[i][r][c] = is_large(max) ? rounded_product(product, scale) - max - shift : fma(product, scale, -shift);
  }
}

// Waits for cotangent . value, if the kernel makes it, and subtracts delta.
template <typename C, typename Statistics>
inline void subtract_delta(thread Accumulator<C::BLOCK>& gradient, thread const Statistics& statistics) {
  if (!C::BY_KEYS || C::MAKES_DK) finish_products(gradient);
  EACH_ELEMENT(C::BLOCK, i, r, c) gradient.at[i][r][c] -= statistics.get(DELTA, i, r, c);
}

// On entry `p` holds query . key, and `gradient` is to hold cotangent . value. That product may still
// run while the probabilities are made, unless a derivative must multiply it first. On return they hold the
// probabilities and the gradients of the scaled products or, with OF_MASK, those of the final scores.
template <bool OF_MASK, typename C, typename Args, typename Statistics>
inline void score_gradients(thread Accumulator<C::BLOCK>& p, thread Accumulator<C::BLOCK>& gradient,
                            thread const Args& args, thread const Mask<C>& mask, ScoreBlock block,
                            thread const Statistics& statistics) {
  const bool has_derivative = (C::CAPPED || C::MOD_HAS_DERIVATIVE) && !OF_MASK;
  if (has_derivative) subtract_delta<C>(gradient, statistics), scale_and_cap<C>(p, gradient, args);
  else if (fuses_scale<C>()) fused_logarithms<C::BLOCK>(p, in_base<C>(args.scale), statistics);
  else scale_and_cap<C>(p, args);
  if (C::MOD_HAS_DERIVATIVE && !OF_MASK) mask.differentiate(p, gradient, args, block);
  mask.apply(p, args, block);
  EACH_ELEMENT(C::BLOCK, i, r, c) {
    if (fuses_scale<C>()) p.at[i][r][c] = exponential<C>(p.at[i][r][c]);
    else
      p.at[i][r][c] =
          exponential<C>(p.at[i][r][c] - statistics.get(MAX, i, r, c)) * statistics.get(NORMALIZER, i, r, c);
  }
  if (!has_derivative) subtract_delta<C>(gradient, statistics);
  EACH_ELEMENT(C::BLOCK, i, r, c) gradient.at[i][r][c] *= p.at[i][r][c];
  // A hidden NaN must not reach the gradient.
  if (C::MASKED || C::MOD_HAS_DERIVATIVE || (C::SKIPS && block.mixed)) {
    EACH_ELEMENT(C::BLOCK, i, r, c) gradient.at[i][r][c] = p.at[i][r][c] == 0.0f ? 0.0f : gradient.at[i][r][c];
  }
}

}  // namespace ops
