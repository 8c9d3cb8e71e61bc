// cross_entropy and its VJP, as row ops (rows/row.h).
//
// `x` may be a slice of the vocabulary that starts at args.first_class. Beside the loss, the forward
// pass saves four `sums` for each row: its max, its sum of exponentials, the target's score and the
// sum of its scores. Those of slices merge into those of the whole vocabulary.
#pragma once

#include "../common/online_softmax.h"

namespace ops {

// A row's class index. If the targets are probabilities, they are in y and `targets` is Absent.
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
inline Target target_of(thread const Args&, Absent) { return Target{-1, false, false}; }

// The online softmax, the sum of z, and the sum of y * z, in which 0 * -inf counts as 0.
template <bool SOFT>
struct OnlineSoftmaxAndScores {
  OnlineSoftmax softmax;
  float score_sum = 0.0f, target_score = 0.0f;

  template <int N>
  inline void raise(thread const Score (&scores)[N]) thread { softmax.raise(scores); }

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

// Class indices without label smoothing need only the online softmax.
inline OnlineSoftmaxAndScores<false> with_scores(OnlineSoftmax softmax) {
  OnlineSoftmaxAndScores<false> total;
  total.softmax = softmax;
  return total;
}

template <bool SOFT>
inline OnlineSoftmaxAndScores<SOFT> with_scores(OnlineSoftmaxAndScores<SOFT> total) { return total; }

template <typename Config, typename Sums>
struct CrossEntropy {
  typedef Sums Accumulator;
  Target target;

  template <typename Args, typename I>
  inline bool begin(thread const Args& args, I row) thread {
    target = target_of(args, args.targets[row]);
    return !target.ignored;
  }

  template <typename Args, typename I>
  inline void finish(thread const Args& args, I row, Accumulator accumulator, bool writes) thread {
    if (!writes) return;
    const auto total = with_scores(accumulator);
    float target_score = target.invalid ? NAN : total.target_score;
    if (target.column >= 0) {
      typename Config::Scoring scoring;
      scoring.begin(args);
      target_score = scoring.score(float(args.x[row * args.x_shape.from_end(0) + target.column]), 0.0f).z;
    }
    const float max = total.softmax.max, log_sum = precise::log(total.softmax.sum), logsumexp = max + log_sum;
    float loss = (1.0f - args.smoothing) * (max - target_score) + log_sum;
    if (args.smoothing > 0.0f) loss += args.smoothing * (max - total.score_sum / float(args.classes));
    if (args.z_loss > 0.0f) loss += args.z_loss * logsumexp * logsumexp;
    args.loss[row] = target.ignored ? 0.0f : loss;
    device float* sums = args.sums + 4 * int64_t(row);
    sums[0] = max, sums[1] = total.softmax.sum, sums[2] = target_score, sums[3] = total.score_sum;
  }
};

// cotangent * (p * (1 + 2 z_loss logsumexp) - smoothed target), from the sums of the whole vocabulary.
template <bool SOFT>
struct CrossEntropyBackward {
  float max = 0.0f, p_factor = 0.0f, target_factor = 0.0f, uniform = 0.0f;
  int column = -1;

  template <typename Args, typename I>
  inline bool begin(thread const Args& args, I row) thread {
    const Target target = target_of(args, args.targets[row]);
    const float row_max = args.sums[4 * int64_t(row)], sum = args.sums[4 * int64_t(row) + 1];
    const float cotangent = target.invalid ? NAN : args.cotangent[row];
    if (target.ignored) return false;
    max = row_max, column = target.column;
    p_factor = cotangent * fma(2.0f * args.z_loss, max + precise::log(sum), 1.0f) * normalizer(sum, false);
    target_factor = cotangent * (1.0f - args.smoothing);
    uniform = cotangent * args.smoothing / float(args.classes);
    return true;
  }

  template <typename I>
  inline float result(Score score, I at) const thread {
    const float wanted = SOFT ? score.y * target_factor : at == column ? target_factor : 0.0f;
    return (fma(fast_exp(score.z - max), p_factor, -uniform) - wanted) * score.derivative;
  }
};

}  // namespace ops
