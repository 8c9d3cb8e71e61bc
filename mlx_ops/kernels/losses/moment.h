// A moment is a sum of exp(z - max) * value, where the value too is measured from a running max.
#pragma once

#include "../common/online_softmax.h"

namespace ops {

// A class of probability 0 adds 0, even if its value is infinite.
inline float weighted(float weight, float value) { return weight == 0.0f ? 0.0f : weight * value; }

// Rescales a moment to a new max, which adds `shift` to each value and multiplies each exponential by `correction`.
inline float shifted_moment(float moment, float sum, float shift, float correction) {
  return sum * correction == 0.0f ? 0.0f : correction * fma(shift, sum, moment);
}

}  // namespace ops
