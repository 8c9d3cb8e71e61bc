// Scale, cap and the online softmax, for a block of scores in an accumulator.
//
// Scores are kept in base 2, so that their exponential is one instruction. Under an additive mask
// or a `score_mod` they stay in base e, since the change of base would overflow the most negative floats.
#pragma once

#include "../common/online_softmax.h"
#include "../matrix/matrix.h"

namespace ops {

template <typename C>
inline float in_base(float natural) {
  return C::ADDITIVE ? natural : rounded_product(natural, 1.44269504f);
}

template <typename C>
inline float exponential(float z) {
  return C::ADDITIVE ? fast_exp(z) : fast_exp2(z);
}

// Turns the products of queries and keys into scores, and multiplies `gradient` by the derivative
// of the cap. The forward pass drops that, and so never computes it.
template <typename C, typename Args>
inline void scale_and_cap(thread Accumulator<C::BLOCK>& z, thread Accumulator<C::BLOCK>& gradient,
                          thread const Args& args) {
  Scoring<typename C::T, bool(C::CAPPED), false> scoring;
  scoring.begin(args);
  if (!C::CAPPED) {
    EACH_ELEMENT(C::BLOCK, i, r, c) z.at[i][r][c] = rounded_product(z.at[i][r][c], in_base<C>(scoring.scale));
  } else if (scoring.may_be_fast()) {
    EACH_ELEMENT(C::BLOCK, i, r, c) {
      const Dual capped = fast_softcap(z.at[i][r][c], in_base<C>(scoring.cap), scoring.scale * scoring.inverse_cap);
      z.at[i][r][c] = capped.value, gradient.at[i][r][c] *= capped.derivative;
    }
  } else {
    EACH_ELEMENT(C::BLOCK, i, r, c) {
      const Dual capped = softcap(rounded_product(z.at[i][r][c], scoring.scale), scoring.cap, scoring.inverse_cap);
      z.at[i][r][c] = in_base<C>(capped.value), gradient.at[i][r][c] *= capped.derivative;
    }
  }
}

template <typename C, typename Args>
inline void scale_and_cap(thread Accumulator<C::BLOCK>& z, thread const Args& args) {
  Accumulator<C::BLOCK> unused;
  unused.clear();
  scale_and_cap<C>(z, unused, args);
}

// The running max and sum of the lane's rows. As in OnlineSoftmax, the max stays finite.
// Until finish(), each of a row's four lanes has the sum of only its own columns.
template <typename C>
struct TileSoftmax {
  float max[LANE_ROWS], sum[LANE_ROWS];

  // A sink is the row's first score. One lane of the row counts it.
  inline void begin(int r, float sink, Place place) thread {
    const float z = in_base<C>(sink);
    max[r] = fmin(fmax(z, -LARGEST_FLOAT), LARGEST_FLOAT);
    sum[r] = lane_column(place) == 0 ? exponential<C>(z - max[r]) : 0.0f;
  }

  // Replaces scores by their exponentials, and rescales `output` to the new max.
  template <int N>
  inline void step(thread Accumulator<C::BLOCK>& z, thread Accumulator<N>& output) thread {
    UNROLL
    for (int r = 0; r < LANE_ROWS; ++r) {
      float raised = max[r];
      UNROLL
      for (int i = 0; i < C::BLOCK / 8; ++i) raised = fmax(raised, fmax(z.at[i][r][0], z.at[i][r][1]));
      raised = fmax(raised, simd_shuffle_xor(raised, ushort(1)));
      raised = fmin(fmax(raised, simd_shuffle_xor(raised, ushort(ROW_PARTNER))), LARGEST_FLOAT);
      const float correction = exponential<C>(max[r] - raised);
      max[r] = raised;
      sum[r] *= correction;
      output.scale_row(r, correction);
    }
    EACH_ELEMENT(C::BLOCK, i, r, c) {
      z.at[i][r][c] = exponential<C>(z.at[i][r][c] - max[r]);
      sum[r] += z.at[i][r][c];
    }
  }

  inline void finish() thread {
    UNROLL
    for (int r = 0; r < LANE_ROWS; ++r) {
      sum[r] += simd_shuffle_xor(sum[r], ushort(1));
      sum[r] += simd_shuffle_xor(sum[r], ushort(ROW_PARTNER));
    }
  }
};

}  // namespace ops
