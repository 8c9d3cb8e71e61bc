// The online softmax: a running max, and the sum of exponentials measured from it.
#pragma once

#include "scores.h"

namespace ops {

#define LARGEST_FLOAT 3.40282347e38f

inline float fast_exp(float x) { return fast_exp2(x * 1.44269504f); }

// The running max stays finite, so z - max is never inf - inf. Then a row of nothing but -inf
// leaves sum == 0, a row with +inf makes it inf, and a row with NaN makes it NaN.
struct OnlineSoftmax {
  float max = -LARGEST_FLOAT;
  float sum = 0.0f;  // of exp(z - max)

  // Raises the running max to at least `z`, rescales the sum to it, and returns that correction.
  inline float raise(float z) thread {
    const float raised = fmin(fmax(z, max), LARGEST_FLOAT), correction = fast_exp(max - raised);
    max = raised;
    sum *= correction;
    return correction;
  }

  template <int N>
  inline float raise(thread const Score (&scores)[N]) thread {
    float largest = max;
    UNROLL
    for (int i = 0; i < N; ++i) largest = fmax(largest, scores[i].z);
    return raise(largest);
  }

  // Adds a score that is no greater than the running max, and returns its exponential.
  inline float add(float z) thread {
    const float e = fast_exp(z - max);
    sum += e;
    return e;
  }

  inline float add(Score score) thread { return add(score.z); }

  // Merges the states of `lanes`, and returns the correction that rescales this lane's part.
  template <typename Lanes>
  inline float merge(Lanes lanes) thread {
    const float correction = raise(lanes.max(max));
    sum = lanes.sum(sum);
    return correction;
  }
};

// 1 / sum. It is 0 for a row that a mask has emptied, and NaN for any other sum of 0 or inf.
// A finite sum is at least 1, so one Newton step is as accurate as a division, and has no branch.
inline float normalizer(float sum, bool masked) {
  const float estimate = fast_reciprocal(sum);
  return masked && sum == 0.0f ? 0.0f : fma(estimate, fma(-sum, estimate, 1.0f), estimate);
}

}  // namespace ops
