// One step of cross entropy over slices of the vocabulary, as a row op (rows/row.h).
//
// It merges the slice's sums into the `earlier` ones, and writes the slice's probabilities under
// those running sums. The running product with the head is rescaled by the row's `correction`, as
// attention's output is. So the gradient of the hidden state needs no second pass over the logits.
#pragma once

#include "cross_entropy.h"

namespace ops {

template <typename Online, typename Config, bool CAPPED>
struct CrossEntropyStep {
  typedef Online Accumulator;
  Target target;
  OnlineSoftmax before;
  float max, factor, inverse_cap;

  // Ignored rows are read too, so that no load waits for the target.
  template <typename Args, typename I>
  inline bool begin(thread const Args& args, I row) thread {
    target = target_of(args, args.targets[row]);
    const Sums earlier = load_sums(args.earlier, row);
    before.max = earlier.max, before.sum = earlier.sum;
    return true;
  }

  template <typename Args, typename I>
  inline void finish(thread const Args& args, I row, Accumulator accumulator, bool writes) thread {
    const Sums own = sums_of(accumulator);
    max = fmax(before.max, own.max);
    const float of_earlier = fast_exp(before.max - max), of_own = fast_exp(own.max - max);
    const float sum = before.sum * of_earlier + own.sum * of_own, inverse_sum = normalizer(sum, true);
    factor = args.gain * inverse_sum, inverse_cap = args.inverse_cap;
    if (!writes) return;
    const Sums earlier = load_sums(args.earlier, row);
    const float moment = shifted_moment(earlier.moment, earlier.sum, earlier.max - max, of_earlier) +
                         shifted_moment(own.moment, own.sum, own.max - max, of_own);
    store_sums(args.sums, row,
               Sums{max, sum, earlier.target_score + score_of<Config>(target, args, row), 0.0f, moment});
    args.correction[row] = earlier.sum * of_earlier * inverse_sum;
  }

  // The target's class is left out, since 1 would be subtracted from it after it was rounded.
  // The cap's derivative is found from the score, which saves a register for each element.
  template <typename I>
  inline float result(Score score, I at) const thread {
    const float ratio = score.z * inverse_cap, derivative = CAPPED ? fma(-ratio, ratio, 1.0f) : 1.0f;
    return at == target.column ? 0.0f : fast_exp(score.z - max) * factor * derivative;
  }
};

// Adds a slice's product with the head, in x, to the corrected total of those before, in y.
struct CorrectedSum {
  float correction;

  template <typename Args, typename I>
  inline bool begin(thread const Args& args, I row) thread {
    correction = args.correction[row];
    return true;
  }

  template <typename I>
  inline float result(Score score, I) const thread {
    return fma(score.y, correction, score.z);
  }
};

}  // namespace ops
