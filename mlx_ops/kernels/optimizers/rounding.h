// Stochastic rounding, as in ops/optimizers/rounding.py. A value goes to either neighbour with the
// probability that makes it right on average, so changes that are too small for its type still add up.
#pragma once

#include "../common/arguments.h"

namespace ops {

// Random bits from a counter. Each bit of the counter changes about half of them.
inline uint scrambled(uint x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

inline float without_low_bits(float x, uint mask, uint random) {
  return x == x ? as_type<float>((as_type<uint>(x) + (random & mask)) & ~mask) : x;
}

// These give a float that the pointer's type holds exactly. They use the low 16 random bits.
inline float rounded_for(device float*, float x, uint) { return x; }
inline float rounded_for(device bfloat*, float x, uint random) { return without_low_bits(x, 0xffff, random); }

// The subnormal halves are as far apart as the smallest normal ones, so they are rounded among those.
inline float rounded_for(device half*, float x, uint random) {
  const float smallest = 6.103515625e-5f, shift = fabs(x) < smallest ? copysign(smallest, x) : 0.0f;
  return without_low_bits(x + shift, 0x1fff, random) - shift;
}

}  // namespace ops
