// The functions that a map's expression may call. Each keeps its relative
// accuracy over the whole line. The polynomials are minimax fits on the stated ranges.
#pragma once

#include "../common/softcap.h"

namespace ops {

// An unqualified name is the precise form, never the fast one.
using precise::acos;
using precise::acosh;
using precise::asin;
using precise::asinh;
using precise::atan;
using precise::atan2;
using precise::atanh;
using precise::cos;
using precise::cosh;
using precise::cospi;
using precise::divide;
using precise::exp;
using precise::exp10;
using precise::exp2;
using precise::fmod;
using precise::log;
using precise::log10;
using precise::log2;
using precise::pow;
using precise::powr;
using precise::rsqrt;
using precise::sin;
using precise::sinh;
using precise::sinpi;
using precise::sqrt;
using precise::tan;
using precise::tanpi;

// With one overload each, max(x, 0) is not ambiguous.
inline float max(float a, float b) { return fmax(a, b); }
inline float min(float a, float b) { return fmin(a, b); }

inline float tanh(float x) { return softcap(x, 1.0f, 1.0f).value; }

inline float clamp_keeping_nan(float x, float low, float high) { return x < low ? low : x > high ? high : x; }

// exp(x) - 1 = 2^k * (1 + p) - 1, with p = expm1(x - k ln 2) fitted on +-0.35.
inline float expm1(float x) {
  const float bounded = clamp_keeping_nan(x, -20.0f, 89.0f);
  const float shifted = fma(bounded, 1.44269504f, 12582912.0f);  // k is now in the low bits
  const float k = shifted - 12582912.0f;
  const float r = fma(k, -1.42860677e-6f, fma(k, -0.693145752f, bounded));
  float p = fma(r, 0.00138829893f, 0.00836718455f);
  p = fma(r, p, 0.0416672155f);
  p = fma(r, p, 0.16666539f);
  p = fma(r, p, 0.49999997f);
  p = fma(r * r, p, r);
  const float s = as_type<float>((as_type<uint>(shifted) + 126u) << 23);  // 2^(k - 1): 2^128 overflows
  return copysign(k == 0.0f ? p : 2.0f * fma(s, p, s - 0.5f), x);
}

// The second term gives back what rounding 1 + x lost.
inline float log1p(float x) {
  const float u = 1.0f + x;
  const float lost = u > 0.0f && u < 1e8f ? (x - (u - 1.0f)) * fast_reciprocal(u) : 0.0f;
  return copysign(precise::log(u) + lost, x);
}

// The fast_ forms are within 2e-5, which is enough for a half-type result. The library's forms
// would take longer than the memory traffic.
inline float fast_log(float x) { return 0.693147181f * fast_log2(x); }

inline float fast_log1p(float x) {
  return fabs(x) < 0.03f ? x * fma(x, fma(x, 0.333333333f, -0.5f), 1.0f) : fast_log(1.0f + x);
}

inline float fast_asinh(float x) {
  const float a = fabs(x), square = fma(a, a, 1.0f);
  const float far_out = fast_log(a > 1e9f ? a : fma(square, rsqrt(square), a)) + (a > 1e9f ? 0.693147181f : 0.0f);
  return copysign(a < 0.03f ? a * fma(a * a, -0.166666667f, 1.0f) : far_out, x);
}

inline float fast_acosh(float x) {
  return x < 1.0f ? NAN : fast_log(x > 1e9f ? x : x + sqrt(fma(x, x, -1.0f))) + (x > 1e9f ? 0.693147181f : 0.0f);
}

inline float fast_atanh(float x) {
  const float a = fabs(x);
  const float far_out = a > 1.0f ? NAN : 0.5f * fast_log((1.0f + a) * fast_reciprocal(1.0f - a));
  return copysign(a < 0.03f ? a * fma(a * a, 0.333333333f, 1.0f) : far_out, x);
}

// erf(x) / x on [0, 1], and log2(erfc(x)) on [1, 4].
inline float erf(float x) {
  const float a = fabs(x), a2 = a * a, b = a > 4.0f ? 4.0f : a;
  float p = fma(a2, -0.000563144626f, 0.00491755828f);
  p = fma(a2, p, -0.0267113186f);
  p = fma(a2, p, 0.112801805f);
  p = fma(a2, p, -0.37612325f);
  p = fma(a2, p, 0.128379121f);
  float q = fma(b, -0.00165970705f, 0.0213203132f);
  q = fma(b, q, -0.127872065f);
  q = fma(b, q, -0.944227993f);
  q = fma(b, q, -1.61212301f);
  q = fma(b, q, -0.00385445007f);
  return copysign(a < 1.0f ? fma(a, p, a) : 1.0f - fast_exp2(q), x);
}

// Rounds half to even, to a multiple of 1 / unit if `finer` and else of unit.
inline float round_to(float x, float unit, bool finer) {
  const float steps = finer ? x * unit : x / unit, whole = rint(steps);
  if (!(fabs(steps) < 8388608.0f)) return x;
  return whole == 0.0f ? whole : finer ? whole / unit : whole * unit;
}

// Rounds an integer likewise, exactly. A result beyond T's range wraps; unit 0 stands for 2^64 or more.
template <typename T>
inline T round_integer(T x, uint64_t unit) {
  if (unit == 0) return T(0);
  const bool minus = x < T(1);
  const uint64_t size = minus ? 0 - uint64_t(x) : uint64_t(x);
  const uint64_t steps = size / unit, rest = size % unit;
  const bool up = rest > unit / 2 || (rest == unit / 2 && steps % 2 == 1);
  const uint64_t rounded = (steps + (up ? 1 : 0)) * unit;
  return T(minus ? 0 - rounded : rounded);
}

}  // namespace ops
