// The divergences between the softmaxes of `x` and `y`, and their VJP, as row ops (rows/row.h).
//
// A row's `sums` are a max, a sum of exponentials and a term, for x and then for y. The terms are
// described in ops/losses/divergence.py. The VJP is for x; that for y swaps the two arrays.
#pragma once

#include "moment.h"

namespace ops {

enum Divergence { KL_FROM_X, KL_FROM_Y, JENSEN_SHANNON };

// The first step. y has a scale of its own, and a cap if Y_CAPPED.
template <typename One, bool Y_CAPPED>
struct PairScoring;

template <typename X, bool CAPPED, bool Y_CAPPED>
struct PairScoring<Scoring<X, CAPPED, false>, Y_CAPPED> {
  Scoring<X, CAPPED, false> of_x;
  Scoring<X, Y_CAPPED, false> of_y;

  template <typename Args, typename I>
  inline void begin(thread const Args& args, I) thread {
    of_x.begin(args);
    of_y.scale = args.y_scale, of_y.cap = args.y_cap, of_y.inverse_cap = args.y_inverse_cap;
  }

  static inline Score hidden() { return Score{-INFINITY, 0.0f, -INFINITY}; }

  inline bool may_be_fast() const thread {
    return CAPPED ? of_x.may_be_fast() && (!Y_CAPPED || of_y.may_be_fast()) : of_y.may_be_fast();
  }

  inline Score score(bool fast, float x, float y) const thread {
    return of_x.score(fast, x, of_y.score(fast, y, 0.0f).z);
  }
  inline Score score(float x, float y) const thread { return score(may_be_fast(), x, y); }
};

// A first step that scores both, and then turns them into log-probabilities by the sums of the whole vocabulary.
template <typename One, bool Y_CAPPED>
struct LogProbabilities {
  PairScoring<One, Y_CAPPED> pair;
  float x_max, x_log_sum, y_max, y_log_sum;

  template <typename Args, typename I>
  inline void begin(thread const Args& args, I row) thread {
    pair.begin(args, row);
    const auto sums = args.sums + 6 * int64_t(row);
    x_max = sums[0], x_log_sum = precise::log(sums[1]), y_max = sums[3], y_log_sum = precise::log(sums[4]);
  }

  static inline Score hidden() { return PairScoring<One, Y_CAPPED>::hidden(); }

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
    UNROLL
    for (int i = 0; i < N; ++i) largest = fmax(largest, scores[i].y);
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
  inline bool begin(thread const Args&, I) thread {
    return true;
  }

  template <typename Args, typename I>
  inline void finish(thread const Args& args, I row, Accumulator pair, bool writes) thread {
    if (!writes) return;
    device float* sums = args.sums + 6 * int64_t(row);
    sums[0] = pair.x.max, sums[1] = pair.x.sum, sums[2] = KIND == KL_FROM_X ? pair.moment : 0.0f;
    sums[3] = pair.y.max, sums[4] = pair.y.sum, sums[5] = KIND == KL_FROM_Y ? pair.moment : 0.0f;
  }
};

// The mixture m = x_share * p + y_share * q, of the probabilities p from x and q from y.
struct Mixture {
  float x_share, y_share;

  template <typename Args>
  inline void begin(thread const Args& args) thread {
    x_share = args.x_share, y_share = args.y_share;
  }

  // Gives p * log(p / m) as z, p as the derivative, and q * log(q / m) as y. Equal logs give exactly 0.
  inline Score terms(Score logs) const thread {
    const bool x_larger = logs.z >= logs.y, equal = logs.z == logs.y;
    const float gap = equal ? 0.0f : fabs(logs.z - logs.y), ratio = fast_exp(-gap);
    const float larger = fast_exp(x_larger ? logs.z : logs.y), smaller = larger * ratio;
    const float mixed = x_larger ? fma(y_share, ratio, x_share) : fma(x_share, ratio, y_share);
    const float log_ratio = equal ? 0.0f : -0.693147181f * fast_log2(mixed);
    const float of_larger = larger * log_ratio, of_smaller = weighted(smaller, log_ratio - gap);
    return x_larger ? Score{of_larger, larger, of_smaller} : Score{of_smaller, smaller, of_larger};
  }
};

// A first step that goes on from the log-probabilities to those terms.
template <typename One, bool Y_CAPPED>
struct MixtureTerms {
  LogProbabilities<One, Y_CAPPED> logs;
  Mixture mixture;

  template <typename Args, typename I>
  inline void begin(thread const Args& args, I row) thread {
    logs.begin(args, row), mixture.begin(args);
  }

  static inline Score hidden() { return Score{0.0f, 0.0f, 0.0f}; }

  inline bool may_be_fast() const thread { return logs.may_be_fast(); }
  inline Score score(bool fast, float x, float y) const thread { return mixture.terms(logs.score(fast, x, y)); }
  inline Score score(float x, float y) const thread { return score(may_be_fast(), x, y); }
};

// The second pass of Jensen-Shannon, which sums the MixtureTerms.
struct JensenShannon {
  struct Accumulator {
    float x = 0.0f, y = 0.0f;

    template <int N>
    inline void raise(thread const Score (&)[N]) thread {}

    inline void add(Score terms) thread { x += terms.z, y += terms.y; }

    template <typename Lanes>
    inline void merge(Lanes lanes) thread {
      x = lanes.sum(x), y = lanes.sum(y);
    }
  };

  template <typename Args, typename I>
  inline bool begin(thread const Args&, I) thread {
    return true;
  }

  template <typename Args, typename I>
  inline void finish(thread const Args& args, I row, Accumulator total, bool writes) thread {
    if (writes) args.terms[2 * int64_t(row)] = total.x, args.terms[2 * int64_t(row) + 1] = total.y;
  }
};

// Over LogProbabilities. With p from x and q from y, it is the cotangent times
//   p * (log(p / q) - KL(p || q)),  p - q,  or  p * (log(p / m) - KL(p || m)) * x_share.
template <int KIND>
struct DivergenceBackward {
  float cotangent, mean;
  Mixture mixture;

  template <typename Args, typename I>
  inline bool begin(thread const Args& args, I row) thread {
    const auto sums = args.sums + 6 * int64_t(row);
    cotangent = args.cotangent[row];
    mixture.begin(args);
    mean = KIND == JENSEN_SHANNON ? sums[2] : sums[2] / sums[1] - precise::log(sums[1] / sums[4]);
    return true;
  }

  template <typename I>
  inline float result(Score logs, I) const thread {
    const float factor = cotangent * logs.derivative;
    if (KIND == KL_FROM_X) return factor * weighted(fast_exp(logs.z), (logs.z - logs.y) - mean);
    if (KIND == KL_FROM_Y) return factor * (fast_exp(logs.z) - fast_exp(logs.y));
    const Score terms = mixture.terms(logs);
    return mixture.x_share * factor * fma(-mean, terms.derivative, terms.z);
  }
};

}  // namespace ops
