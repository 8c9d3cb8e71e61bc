// The reductions of a fused function. Each takes a pack of terms at a time, and merges as rows/merge.h says.
#pragma once

#include "../common/online_softmax.h"

namespace ops {

struct Sum {
  float sum = 0.0f;

  template <int N>
  inline void add(thread const float (&terms)[N]) thread {
    float of_pack = terms[0];
    UNROLL
    for (int i = 1; i < N; ++i) of_pack += terms[i];
    sum += of_pack;
  }

  template <typename Lanes>
  inline void merge(Lanes lanes) thread {
    sum = lanes.sum(sum);
  }
};

// fmax() drops a NaN, so that is noted apart.
struct Max {
  float max = -INFINITY, has_nan = 0.0f;

  template <int N>
  inline void add(thread const float (&terms)[N]) thread {
    UNROLL
    for (int i = 0; i < N; ++i) max = fmax(max, terms[i]), has_nan = terms[i] != terms[i] ? 1.0f : has_nan;
  }

  template <typename Lanes>
  inline void merge(Lanes lanes) thread {
    max = lanes.max(max), has_nan = lanes.max(has_nan);
  }

  inline float value() const thread { return has_nan > 0.0f ? NAN : max; }
};

// The online softmax, whose `max` and `sum` give both the softmax and the logsumexp in one pass.
struct Exponentials {
  float max = -LARGEST_FLOAT, sum = 0.0f;

  template <int N>
  inline void add(thread const float (&terms)[N]) thread {
    OnlineSoftmax state = {max, sum};
    float largest = max;
    UNROLL
    for (int i = 0; i < N; ++i) largest = fmax(largest, terms[i]);
    state.raise(largest);
    UNROLL
    for (int i = 0; i < N; ++i) state.add(terms[i]);
    max = state.max, sum = state.sum;
  }

  template <typename Lanes>
  inline void merge(Lanes lanes) thread {
    OnlineSoftmax state = {max, sum};
    state.merge(lanes);
    max = state.max, sum = state.sum;
  }
};

}  // namespace ops
