// softmax_step and its VJP, as row ops (rows/row.h).
#pragma once

#include "../common/online_softmax.h"

namespace ops {

// A SoftmaxState with sum == 0 is empty, whatever its max says.
inline OnlineSoftmax from_state(float max, float sum) {
  OnlineSoftmax state;
  if (sum != 0.0f) state.max = fmin(fmax(max, state.max), LARGEST_FLOAT);
  state.sum = sum;
  return state;
}

// The factor that takes `old` to a new max. There is nothing to carry over from an empty state.
inline float correction_for(OnlineSoftmax old, float max) { return old.sum == 0.0f ? 0.0f : fast_exp(old.max - max); }

// Folds a tile of scores into a running state, and writes p = exp(z - new max).
template <typename Config>
struct SoftmaxStep {
  typedef OnlineSoftmax Accumulator;
  float old_max, old_sum, max;

  template <typename Args, typename I>
  inline bool begin(thread const Args& args, I row) thread {
    old_max = args.old_max[row], old_sum = args.old_sum[row];
    return true;
  }

  template <typename Args, typename I>
  inline void finish(thread const Args& args, I row, Accumulator softmax, bool writes) thread {
    const OnlineSoftmax old = from_state(old_max, old_sum);
    softmax.raise(old.max);
    max = softmax.max;
    if (!writes) return;
    const float correction = correction_for(old, max), sum = fma(old.sum, correction, softmax.sum);
    args.correction[row] = correction;
    args.new_max[row] = sum == 0.0f ? -INFINITY : max;
    args.new_sum[row] = sum;
  }

  template <typename I>
  inline float result(Score score, I) const thread {
    return fast_exp(score.z - max);
  }
};

// The online softmax, the sum of exp(z - max) * y, and the number of scores that equal the max.
struct OnlineDotAndTies {
  OnlineSoftmax softmax;
  float dot = 0.0f, ties = 0.0f;

  template <int N>
  inline void raise(thread const Score (&scores)[N]) thread {
    const float before = softmax.max;
    dot *= softmax.raise(scores);
    if (softmax.max > before) ties = 0.0f;
  }

  inline void add(Score score) thread {
    dot = fma(softmax.add(score), score.y, dot);
    ties += score.z == softmax.max ? 1.0f : 0.0f;
  }

  template <typename Lanes>
  inline void merge(Lanes lanes) thread {
    const float before = softmax.max;
    dot = lanes.sum(dot * softmax.merge(lanes));
    ties = lanes.sum(softmax.max > before ? 0.0f : ties);
  }
};

// y is the cotangent of p. All four results depend on the new max. The gradient of that max is divided
// evenly among the scores that equal it, or else goes to the old max.
template <typename Config>
struct SoftmaxStepBackward {
  typedef OnlineDotAndTies Accumulator;
  float max, sum_cotangent, tie_gradient;

  template <typename Args, typename I>
  inline bool begin(thread const Args& args, I row) thread {
    sum_cotangent = args.sum_cotangent[row];
    return true;
  }

  template <typename Args, typename I>
  inline void finish(thread const Args& args, I row, Accumulator total, bool writes) thread {
    const OnlineSoftmax old = from_state(args.old_max[row], args.old_sum[row]);
    const float ties = old.max > total.softmax.max ? 0.0f : total.ties;
    const float dot = total.dot * total.softmax.raise(old.max);
    max = total.softmax.max;
    const float correction = correction_for(old, max);
    const float through_scores = fma(sum_cotangent, total.softmax.sum, dot);
    const float through_correction = fma(sum_cotangent, old.sum, args.correction_cotangent[row]) * correction;
    const float max_gradient = args.max_cotangent[row] - through_scores - through_correction;
    tie_gradient = ties > 0.0f ? max_gradient / ties : 0.0f;
    if (!writes) return;
    args.old_max_gradient[row] = through_correction + (ties == 0.0f && old.sum != 0.0f ? max_gradient : 0.0f);
    args.old_sum_gradient[row] = sum_cotangent * correction;
  }

  template <typename I>
  inline float result(Score score, I) const thread {
    const float direct = fast_exp(score.z - max) * (score.y + sum_cotangent);
    return (direct + (score.z == max ? tie_gradient : 0.0f)) * score.derivative;
  }
};

}  // namespace ops
