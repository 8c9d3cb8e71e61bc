// The divergences between the softmaxes of `x` and `y`, and their VJP, as row ops (rows/row.h).
//
// A row's `sums` are a max, a sum of exponentials and a term, for x and then for y. The terms are
// described in ops/losses/divergence.py. The VJP is for x; that for y swaps the two arrays.
#pragma once

#include "moment.h"

namespace ops {

enum Divergence { KL_FROM_X, KL_FROM_Y, JENSEN_SHANNON };

// The first step, which scores y as it does x.
template <typename One>
struct PairScoring {
  One one;

  template <typename Args, typename I>
  inline void begin(thread const Args& args, I) thread { one.begin(args); }

  static inline Score hidden() { return Score{-INFINITY, 0.0f, -INFINITY}; }

  inline bool may_be_fast() const thread { return one.may_be_fast(); }

  inline Score score(bool fast, float x, float y) const thread {
    const Score of_y = one.score(fast, y, 0.0f);
    return one.score(fast, x, of_y.z);
  }

  inline Score score(float x, float y) const thread { return score(may_be_fast(), x, y); }
};

// A first step that scores both, and then turns them into log-probabilities by the sums of the whole vocabulary.
template <typename One>
struct LogProbabilities {
  PairScoring<One> pair;
  float x_max, x_log_sum, y_max, y_log_sum;

  template <typename Args, typename I>
  inline void begin(thread const Args& args, I row) thread {
    pair.begin(args, row);
    const auto sums = args.sums + 6 * int64_t(row);
    x_max = sums[0], x_log_sum = precise::log(sums[1]), y_max = sums[3], y_log_sum = precise::log(sums[4]);
  }

  static inline Score hidden() { return PairScoring<One>::hidden(); }

  inline bool may_be_fast() const thread { return pair.may_be_fast(); }

  inline Score score(bool fast, float x, float y) const thread {
    const Score raw = pair.score(fast, x, y);
    return Score{(raw.z - x_max) - x_log_sum, raw.derivative, (raw.y - y_max) - y_log_sum};
  }

  inline Score score(float x, float y) const thread { return score(may_be_fast(), x, y); }
};

// Both online softmaxes, and the moment of the side that a KL divergence is measured from.
template <int KIND>
struct OnlinePair {
  OnlineSoftmax x, y;
  float moment = 0.0f;

  inline void rescale_moment(OnlinePair before, float x_correction, float y_correction) thread {
    const float shift = (before.x.max - x.max) - (before.y.max - y.max);
    if (KIND == KL_FROM_X) moment = shifted_moment(moment, before.x.sum, shift, x_correction);
    if (KIND == KL_FROM_Y) moment = shifted_moment(moment, before.y.sum, -shift, y_correction);
  }

  template <int N>
  inline void raise(thread const Score (&scores)[N]) thread {
    const OnlinePair before = *this;
    float largest = y.max;
    UNROLL for (int i = 0; i < N; ++i) largest = fmax(largest, scores[i].y);
    const float x_correction = x.raise(scores), y_correction = y.raise(largest);
    rescale_moment(before, x_correction, y_correction);
  }

  inline void add(Score score) thread {
    const float of_x = x.add(score.z), of_y = y.add(score.y), difference = (score.z - x.max) - (score.y - y.max);
    if (KIND == KL_FROM_X) moment += weighted(of_x, difference);
    if (KIND == KL_FROM_Y) moment -= weighted(of_y, difference);
  }

  template <typename Lanes>
  inline void merge(Lanes lanes) thread {
    const OnlinePair before = *this;
    const float x_correction = x.merge(lanes), y_correction = y.merge(lanes);
    rescale_moment(before, x_correction, y_correction);
    moment = lanes.sum(moment);
  }
};

template <int KIND>
struct DivergenceSums {
  typedef OnlinePair<KIND> Accumulator;

  template <typename Args, typename I>
  inline bool begin(thread const Args&, I) thread { return true; }

  template <typename Args, typename I>
  inline void finish(thread const Args& args, I row, Accumulator pair, bool writes) thread {
    if (!writes) return;
    device float* sums = args.sums + 6 * int64_t(row);
    sums[0] = pair.x.max, sums[1] = pair.x.sum, sums[2] = KIND == KL_FROM_X ? pair.moment : 0.0f;
    sums[3] = pair.y.max, sums[4] = pair.y.sum, sums[5] = KIND == KL_FROM_Y ? pair.moment : 0.0f;
  }
};

// p * log(p / m) for x and for y, where m is the mean of the two probabilities.
struct MixtureTerms {
  float x, y;
  float probability;  // of x
};

// Written in the difference of the log-probabilities, so that equal ones give exactly 0.
inline MixtureTerms mixture_terms(Score logs) {
  const bool x_larger = logs.z >= logs.y;
  const float gap = logs.z == logs.y ? 0.0f : fabs(logs.z - logs.y), ratio = fast_exp(-gap);
  const float larger = fast_exp(x_larger ? logs.z : logs.y), smaller = larger * ratio;
  const float log_ratio = -0.693147181f * fast_log2(fma(0.5f, ratio, 0.5f));
  const float of_larger = larger * log_ratio, of_smaller = weighted(smaller, log_ratio - gap);
  return x_larger ? MixtureTerms{of_larger, of_smaller, larger} : MixtureTerms{of_smaller, of_larger, smaller};
}

// The second pass of Jensen-Shannon, over LogProbabilities.
struct JensenShannon {
  struct Accumulator {
    float x = 0.0f, y = 0.0f;

    template <int N>
    inline void raise(thread const Score (&)[N]) thread {}

    inline void add(Score logs) thread {
      const MixtureTerms terms = mixture_terms(logs);
      x += terms.x, y += terms.y;
    }

    template <typename Lanes>
    inline void merge(Lanes lanes) thread { x = lanes.sum(x), y = lanes.sum(y); }
  };

  template <typename Args, typename I>
  inline bool begin(thread const Args&, I) thread { return true; }

  template <typename Args, typename I>
  inline void finish(thread const Args& args, I row, Accumulator total, bool writes) thread {
    if (writes) args.terms[2 * int64_t(row)] = total.x, args.terms[2 * int64_t(row) + 1] = total.y;
  }
};

// Over LogProbabilities. With p from x and q from y, it is the cotangent times
//   p * (log(p / q) - KL(p || q)),  p - q,  or  p * (log(p / m) - KL(p || m)) / 2.
template <int KIND>
struct DivergenceBackward {
  float cotangent, mean;

  template <typename Args, typename I>
  inline bool begin(thread const Args& args, I row) thread {
    const auto sums = args.sums + 6 * int64_t(row);
    cotangent = args.cotangent[row];
    mean = KIND == JENSEN_SHANNON ? sums[2] : sums[2] / sums[1] - precise::log(sums[1] / sums[4]);
    return true;
  }

  template <typename I>
  inline float result(Score logs, I) const thread {
    const float factor = cotangent * logs.derivative;
    if (KIND == KL_FROM_X) return factor * weighted(fast_exp(logs.z), (logs.z - logs.y) - mean);
    if (KIND == KL_FROM_Y) return factor * (fast_exp(logs.z) - fast_exp(logs.y));
    const MixtureTerms terms = mixture_terms(logs);
    return 0.5f * factor * fma(-mean, terms.probability, terms.x);
  }
};

}  // namespace ops
