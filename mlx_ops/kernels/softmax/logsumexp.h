// logsumexp and its VJP, as row ops (rows/row.h).
#pragma once

#include "../common/online_softmax.h"

namespace ops {

// max + log(sum). The two are also saved, as each row's `state`, for the VJP.
template <typename Config>
struct Logsumexp {
  typedef OnlineSoftmax Accumulator;

  template <typename Args, typename I>
  inline bool begin(thread const Args&, I) thread {
    return true;
  }

  template <typename Args, typename I>
  inline void finish(thread const Args& args, I row, Accumulator softmax, bool writes) thread {
    if (!writes) return;
    store_one(args.logsumexp + row, softmax.max + precise::log(softmax.sum));
    args.state[2 * row] = softmax.max, args.state[2 * row + 1] = softmax.sum;
  }
};

// p times the row's cotangent.
template <typename Config>
struct LogsumexpBackward {
  float max, factor;

  template <typename Args, typename I>
  inline bool begin(thread const Args& args, I row) thread {
    max = args.state[2 * row];
    factor = float(args.cotangent[row]) * normalizer(args.state[2 * row + 1], Config::MASKED);
    return true;
  }

  template <typename I>
  inline float result(Score score, I) const thread {
    return fast_exp(score.z - max) * (factor * score.derivative);
  }
};

}  // namespace ops
