// log_softmax and its VJP, as row ops (rows/row.h).
#pragma once

#include "../common/online_softmax.h"

namespace ops {

// (z - max) - log(sum). Adding the max to the logarithm first could round the logarithm away.
template <typename Config>
struct LogSoftmax {
  typedef OnlineSoftmax Accumulator;
  float max, log_sum;

  template <typename Args, typename I>
  inline bool begin(thread const Args&, I) thread {
    return true;
  }

  template <typename Args, typename I>
  inline void finish(thread const Args&, I, Accumulator softmax, bool) thread {
    max = softmax.max;
    log_sum = Config::MASKED && softmax.sum == 0.0f ? 0.0f : precise::log(softmax.sum);
  }

  template <typename I>
  inline float result(Score score, I) const thread {
    return (score.z - max) - log_sum;
  }
};

// The online softmax, and the plain sum of y.
struct OnlineSoftmaxAndSum {
  OnlineSoftmax softmax;
  float y_sum = 0.0f;

  template <int N>
  inline void raise(thread const Score (&scores)[N]) thread {
    softmax.raise(scores);
  }

  inline void add(Score score) thread { softmax.add(score), y_sum += score.y; }

  template <typename Lanes>
  inline void merge(Lanes lanes) thread {
    softmax.merge(lanes), y_sum = lanes.sum(y_sum);
  }
};

// y - p * sum(y), where y is the cotangent.
template <typename Config>
struct LogSoftmaxBackward {
  typedef OnlineSoftmaxAndSum Accumulator;
  float max, factor;
  bool empty;

  template <typename Args, typename I>
  inline bool begin(thread const Args&, I) thread {
    return true;
  }

  template <typename Args, typename I>
  inline void finish(thread const Args&, I, Accumulator total, bool) thread {
    max = total.softmax.max, factor = total.y_sum * normalizer(total.softmax.sum, Config::MASKED);
    empty = Config::MASKED && total.softmax.sum == 0.0f;
  }

  template <typename I>
  inline float result(Score score, I) const thread {
    return empty ? 0.0f : fma(-fast_exp(score.z - max), factor, score.y) * score.derivative;
  }
};

}  // namespace ops
