// Activations and their derivatives, with full relative accuracy in their tails.
#pragma once

#include "functions.h"

namespace ops {

// A Decay is exp(-a) as the product of two factors, to be multiplied in one after the other:
// a result can be a normal number where the exponential alone would flush to zero.
struct Decay {
  float first, second;
};

inline Decay fast_decay(float a, float rate) {
  const float root = fast_exp2(a * (-0.5f * rate));
  const Decay decay = {root, root};
  return decay;
}

// Here and below, `to_half` says that the result will be rounded to a half type.
inline Decay decay_of(float a, bool to_half) {
  if (to_half) return fast_decay(a, 1.44269504f);
  const Decay decay = {exp(a > 64.0f ? 32.0f - a : -a), a > 64.0f ? 1.26641655e-14f : 1.0f};
  return decay;
}

// x * sigmoid(w) and its derivative, for e = exp(-|w|) and rate = x * dw/dx. w has the sign of `side`.
inline Dual logistic_gate(float x, float side, Decay e, float rate) {
  const float r = fast_reciprocal(fma(e.first, e.second, 1.0f));
  const float first = side < 0.0f ? e.first : 1.0f, second = side < 0.0f ? e.second : 1.0f;
  const Dual result = {x * r * first * second, fma(rate * e.first * r, e.second * r, r * first * second)};
  return result;
}

inline Dual logistic(float x, bool to_half) {
  const Decay decay = decay_of(fabs(x), to_half);
  const float e = decay.first * decay.second, r = fast_reciprocal(1.0f + e);
  const Dual result = {x < 0.0f ? e * r : r, e * r * r};
  return result;
}

inline float sigmoid(float x) { return logistic(x, false).value; }

inline Dual silu(float x, bool to_half) {
  const float b = clamp_keeping_nan(x, -200.0f, 200.0f);
  return logistic_gate(x < -200.0f ? b : x, x, decay_of(fabs(b), to_half), b);
}

// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel in the tail. w is 2u / ln 2.
inline Dual gelu_approx(float x) {
  const float b = clamp_keeping_nan(x, -16.0f, 16.0f), b2 = b * b;
  const float w = b * fma(b2, 0.102943240f, 2.30220820f);
  return logistic_gate(x < -16.0f ? b : x, x, fast_decay(fabs(w), 1.0f), b * fma(b2, 0.214064449f, 1.59576912f));
}

// The normal tail beyond a is exp(-a^2 / 2) * t * P(t), t = 1 / (1 + 0.3 a), on [0, 15].
inline Dual gelu(float x) {
  const float a = fabs(x) > 16.0f ? 16.0f : fabs(x);
  const float t = fast_reciprocal(fma(a, 0.3f, 1.0f));
  float p = fma(t, 0.0351784043f, -0.155141056f);
  p = fma(t, p, 0.202814221f);
  p = fma(t, p, -0.0504422933f);
  p = fma(t, p, 0.126857728f);
  p = fma(t, p, 0.100425653f);
  p = fma(t, p, 0.120672725f);
  p = fma(t, p, 0.119634531f) * t;
  const float root = fast_exp2(a * a * -0.360673760f);
  const float tail = p * root, derivative = fma(a, -0.398942280f, p) * root * root;
  const Dual left = {-a * tail * root, derivative}, right = {x * fma(-tail, root, 1.0f), 1.0f - derivative};
  return x < 0.0f ? left : right;
}

}  // namespace ops
