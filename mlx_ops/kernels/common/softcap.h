// cap * tanh(x / cap), for the softcap map, for tanh itself and for capped scores.
#pragma once

namespace ops {

// A function's value and derivative at one point. The compiler drops whichever goes unused.
struct Dual {
  float value;
  float derivative;
};

// The exponential form cancels near 0, where a minimax polynomial (relative
// error 4e-8) takes over. Every step is an explicit fma or a lone product, so
// that all kernels get the same bits from the same x.
inline Dual softcap(float x, float cap, float inverse_cap) {
  const float a = fabs(x);
  const float u = a * inverse_cap, u2 = u * u;
  const float r = fast_reciprocal(fast_exp2(u * 2.88539008f) + 1.0f);
  float p = fma(u2, -0.00476948498f, 0.0196649078f);
  p = fma(u2, p, -0.0533902571f);
  p = fma(u2, p, 0.133265212f);
  p = fma(u2, p, -0.333330691f);
  const float near_zero = fma(a * u2, p, a), far_out = fma(-2.0f * cap, r, cap);
  const Dual result = {copysign(u < 0.75f ? near_zero : far_out, x), r * fma(r, -4.0f, 4.0f)};
  return result;
}

// cap * tanh(x * rate) by the exponential form alone takes a third of the work, and is within
// 3e-7 * cap. The derivative is that of the tanh.
inline Dual fast_softcap(float x, float cap, float rate) {
  const float w = x * (rate * 2.88539008f), r = fast_reciprocal(fast_exp2(fabs(w)) + 1.0f);
  const Dual result = {copysign(fma(-2.0f * cap, r, cap), w), r * fma(r, -4.0f, 4.0f)};
  return result;
}

}  // namespace ops
