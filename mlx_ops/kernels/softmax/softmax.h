// softmax and its VJP, as row ops (rows/row.h).
//
// The VJP recomputes the probabilities from the input. That reads no more than a saved output would, and does not
// inherit that output's rounding to a half type.
#pragma once

#include "../common/online_softmax.h"

namespace ops {

// A sink is one more score, in the denominator only. These return its exponential.
inline float add_sink(thread OnlineSoftmax& softmax, float sink, thread float& correction) {
  correction = softmax.raise(sink);
  return softmax.add(sink);
}

inline float add_sink(thread OnlineSoftmax&, Absent, thread float& correction) {
  correction = 1.0f;
  return 0.0f;
}

// exp(z) / (sum(exp(z)) + exp(sink))
template <typename Config>
struct Softmax {
  typedef OnlineSoftmax Accumulator;
  float max, inverse_sum;

  template <typename Args, typename I>
  inline bool begin(thread const Args&, I) thread {
    return true;
  }

  template <typename Args, typename I>
  inline void finish(thread const Args& args, I row, Accumulator softmax, bool) thread {
    float correction;
    add_sink(softmax, args.sinks[row], correction);
    max = softmax.max, inverse_sum = normalizer(softmax.sum, Config::MASKED);
  }

  template <typename I>
  inline float result(Score score, I) const thread {
    return fast_exp(score.z - max) * inverse_sum;
  }
};

// The online softmax, and the sum of exp(z - max) * y.
struct OnlineDot {
  OnlineSoftmax softmax;
  float dot = 0.0f;

  template <int N>
  inline void raise(thread const Score (&scores)[N]) thread {
    dot *= softmax.raise(scores);
  }

  inline void add(Score score) thread { dot = fma(softmax.add(score), score.y, dot); }

  template <typename Lanes>
  inline void merge(Lanes lanes) thread {
    dot = lanes.sum(dot * softmax.merge(lanes));
  }
};

// p * (y - sum(p * y)), where y is the cotangent. p is computed again from x, since the forward
// result may have been rounded to 8 bits and costs as much to read.
template <typename Config>
struct SoftmaxBackward {
  typedef OnlineDot Accumulator;
  float max, inverse_sum, mean;

  template <typename Args, typename I>
  inline bool begin(thread const Args&, I) thread {
    return true;
  }

  template <typename Args, typename I>
  inline void finish(thread const Args& args, I row, Accumulator total, bool writes) thread {
    float correction;
    const float sink = add_sink(total.softmax, args.sinks[row], correction);
    max = total.softmax.max, inverse_sum = normalizer(total.softmax.sum, Config::MASKED);
    mean = total.dot * correction * inverse_sum;
    if (writes) store_one(args.sinks_gradient + row, -sink * inverse_sum * mean);
  }

  template <typename I>
  inline float result(Score score, I) const thread {
    return fast_exp(score.z - max) * (inverse_sum * score.derivative) * (score.y - mean);
  }
};

}  // namespace ops
