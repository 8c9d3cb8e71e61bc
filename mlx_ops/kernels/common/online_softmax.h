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

  // Lifts the running max to at least `z`, and returns the factor by which the sum shrank.
  inline float raise(float z) thread {
    const float raised = fmin(fmax(z, max), LARGEST_FLOAT), correction = fast_exp(max - raised);
    max = raised;
    sum *= correction;
    return correction;
  }

  template <int N>
  inline float raise(thread const Score (&scores)[N]) thread {
    float largest = max;
    UNROLL for (int i = 0; i < N; ++i) largest = fmax(largest, scores[i].z);
    return raise(largest);
  }

  // Adds a score that is no greater than the running max, and returns its exponential.
  inline float add(float z) thread {
    const float e = fast_exp(z - max);
    sum += e;
    return e;
  }

  inline float add(Score score) thread { return add(score.z); }

  // Gives each of `lanes` the state of all of them, and returns the correction of its own part.
  template <typename Lanes>
  inline float merge(Lanes lanes) thread {
    const float correction = raise(lanes.max(max));
    sum = lanes.sum(sum);
    return correction;
  }
};

// 1 / sum. It is 0 for a row that a mask has emptied, and NaN for one that holds +inf.
inline float normalizer(float sum, bool masked) {
  return masked && sum == 0.0f ? 0.0f : sum == INFINITY ? NAN : 1.0f / sum;
}

}  // namespace ops
