// Cross entropy, entropy and their VJP, as row ops (rows/row.h).
//
// `x` may be a slice of the vocabulary that starts at args.first_class. Beside the loss, the forward
// pass saves the five `sums` of each row. The sums of slices merge into the whole vocabulary's.
#pragma once

#include "moment.h"

namespace ops {

// A row's class index. `targets` is Absent if there are none, or if they are probabilities, in y.
struct Target {
  int column;  // It is -1 where the class is not in this slice.
  bool ignored, invalid;
};

template <typename Args, typename T>
inline Target target_of(thread const Args& args, T given) {
  const int64_t label = int64_t(given);
  Target target = {-1, args.ignores && label == args.ignore_index, false};
  target.invalid = !target.ignored && (label < 0 || label >= args.classes);
  if (!target.ignored && !target.invalid) {
    const int64_t column = label - args.first_class;
    if (column >= 0 && column < args.x_shape.from_end(0)) target.column = int(column);
  }
  return target;
}

template <typename Args>
inline Target target_of(thread const Args&, Absent) {
  return Target{-1, false, false};
}

// The online softmax, the sum of z, and the sum of y * z, in which 0 * -inf counts as 0.
template <bool SOFT>
struct OnlineSoftmaxAndScores {
  OnlineSoftmax softmax;
  float score_sum = 0.0f, target_score = 0.0f;

  template <int N>
  inline void raise(thread const Score (&scores)[N]) thread {
    softmax.raise(scores);
  }

  inline void add(Score score) thread {
    softmax.add(score), score_sum += score.z;
    if (SOFT) target_score += score.y == 0.0f ? 0.0f : score.y * score.z;
  }

  template <typename Lanes>
  inline void merge(Lanes lanes) thread {
    softmax.merge(lanes), score_sum = lanes.sum(score_sum);
    if (SOFT) target_score = lanes.sum(target_score);
  }
};

// The online softmax and its moment, from which the entropy follows.
struct OnlineEntropy {
  OnlineSoftmax softmax;
  float moment = 0.0f;

  template <int N>
  inline void raise(thread const Score (&scores)[N]) thread {
    const OnlineSoftmax before = softmax;
    const float correction = softmax.raise(scores);
    moment = shifted_moment(moment, before.sum, before.max - softmax.max, correction);
  }

  inline void add(Score score) thread { moment += weighted(softmax.add(score), score.z - softmax.max); }

  template <typename Lanes>
  inline void merge(Lanes lanes) thread {
    const OnlineSoftmax before = softmax;
    const float correction = softmax.merge(lanes);
    moment = lanes.sum(shifted_moment(moment, before.sum, before.max - softmax.max, correction));
  }
};

// As in ops/losses/likelihood.py. Each accumulator makes only those that its loss needs.
struct Sums {
  enum { FLOATS = 5 };
  float max, sum, target_score, score_sum, moment;
};

inline Sums sums_of(OnlineSoftmax a) { return Sums{a.max, a.sum, 0.0f, 0.0f, 0.0f}; }
inline Sums sums_of(OnlineEntropy a) { return Sums{a.softmax.max, a.softmax.sum, 0.0f, 0.0f, a.moment}; }

template <bool SOFT>
inline Sums sums_of(OnlineSoftmaxAndScores<SOFT> a) {
  return Sums{a.softmax.max, a.softmax.sum, a.target_score, a.score_sum, 0.0f};
}

template <typename Pointer>
inline Sums load_sums(Pointer from, int64_t row) {
  from += Sums::FLOATS * row;
  return Sums{from[0], from[1], from[2], from[3], from[4]};
}

inline Sums load_sums(Absent, int64_t) { return sums_of(OnlineSoftmax()); }

inline void store_sums(device float* to, int64_t row, Sums sums) {
  to += Sums::FLOATS * row;
  to[0] = sums.max, to[1] = sums.sum, to[2] = sums.target_score, to[3] = sums.score_sum, to[4] = sums.moment;
}

// The score of the target's class, which is 0 where that is in another slice.
template <typename Config, typename Args, typename I>
inline float score_of(Target target, thread const Args& args, I row) {
  if (target.column < 0) return target.invalid ? NAN : 0.0f;
  typename Config::Scoring scoring;
  scoring.begin(args);
  return scoring.score(float(args.x[row * args.x_shape.from_end(0) + target.column]), 0.0f).z;
}

template <typename Config, typename Online>
struct CrossEntropy {
  typedef Online Accumulator;
  Target target;

  template <typename Args, typename I>
  inline bool begin(thread const Args& args, I row) thread {
    target = target_of(args, args.targets[row]);
    return !target.ignored;
  }

  template <typename Args, typename I>
  inline void finish(thread const Args& args, I row, Accumulator accumulator, bool writes) thread {
    if (!writes) return;
    Sums sums = sums_of(accumulator);
    sums.target_score += score_of<Config>(target, args, row);
    const float log_sum = precise::log(sums.sum), logsumexp = sums.max + log_sum;
    float loss = (1.0f - args.smoothing) * (sums.max - sums.target_score) + log_sum;
    if (args.smoothing > 0.0f) loss += args.smoothing * (sums.max - sums.score_sum / float(args.classes));
    if (args.z_loss > 0.0f) loss += args.z_loss * logsumexp * logsumexp;
    args.loss[row] = target.ignored ? 0.0f : loss;
    store_sums(args.sums, row, sums);
  }
};

// cotangent * (p * (1 + 2 z_loss logsumexp) - smoothed target), from the sums of the whole vocabulary.
// With ENTROPY there is no smoothing, and it adds entropy_cotangent * p * (mean z - z).
template <bool SOFT, bool ENTROPY>
struct CrossEntropyBackward {
  float max = 0.0f, p_factor = 0.0f, z_factor = 0.0f, target_factor = 0.0f, uniform = 0.0f;
  int column = -1;

  template <typename Args, typename I>
  inline bool begin(thread const Args& args, I row) thread {
    const Target target = target_of(args, args.targets[row]);
    const Sums sums = load_sums(args.sums, row);
    const float cotangent = target.invalid ? NAN : args.cotangent[row], inverse_sum = normalizer(sums.sum, false);
    if (target.ignored) return false;
    max = sums.max, column = target.column;
    p_factor = cotangent * fma(2.0f * args.z_loss, max + precise::log(sums.sum), 1.0f) * inverse_sum;
    if (ENTROPY) {
      z_factor = -to_float(args.entropy_cotangent[row]) * inverse_sum;
      p_factor -= z_factor * sums.moment * inverse_sum;
    }
    target_factor = cotangent * (1.0f - args.smoothing);
    uniform = cotangent * args.smoothing / float(args.classes);
    return true;
  }

  template <typename I>
  inline float result(Score score, I at) const thread {
    const float wanted = SOFT ? score.y * target_factor : at == column ? target_factor : 0.0f;
    const float e = fast_exp(score.z - max), offset = ENTROPY ? z_factor * weighted(e, score.z - max) : -uniform;
    return (fma(e, p_factor, offset) - wanted) * score.derivative;
  }
};

}  // namespace ops
