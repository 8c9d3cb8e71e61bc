// The part of Metal's math library that CUDA lacks or spells differently.
#pragma once

#define M_E_F 2.71828183f
#define M_LOG2E_F 1.44269504f
#define M_LOG10E_F 0.434294482f
#define M_LN2_F 0.693147181f
#define M_LN10_F 2.30258509f
#define M_PI_F 3.14159265f
#define M_PI_2_F 1.57079633f
#define M_PI_4_F 0.785398163f
#define M_1_PI_F 0.318309886f
#define M_2_PI_F 0.636619772f
#define M_2_SQRTPI_F 1.12837917f
#define M_SQRT2_F 1.41421356f
#define M_SQRT1_2_F 0.707106781f
#define MAXFLOAT 3.40282347e38f

namespace ops {

namespace precise {
using ::abs, ::acos, ::acosh, ::asin, ::asinh, ::atan, ::atan2, ::atanh, ::ceil, ::copysign;
using ::cos, ::cosh, ::cospi, ::exp, ::exp10, ::exp2, ::fabs, ::fdim, ::floor, ::fma, ::fmax;
using ::fmin, ::fmod, ::isfinite, ::isinf, ::isnan, ::ldexp, ::log10, ::log2, ::max, ::min;
using ::pow, ::rint, ::round, ::rsqrt, ::signbit, ::sin, ::sinh, ::sinpi, ::sqrt, ::tan;
using ::tanh, ::trunc;
inline float clamp(float x, float low, float high) { return fmin(fmax(x, low), high); }
inline float divide(float a, float b) { return a / b; }
inline float fract(float x) { return fmin(x - floor(x), 0.99999994f); }
inline float mix(float a, float b, float t) { return a + (b - a) * t; }
inline float powr(float x, float y) { return pow(x, y); }
inline float saturate(float x) { return clamp(x, 0.0f, 1.0f); }
inline float select(float no, float yes, bool which) { return which ? yes : no; }
inline float sign(float x) { return x > 0.0f ? 1.0f : x < 0.0f ? -1.0f : x == 0.0f ? x : 0.0f; }
inline float tanpi(float x) { return sinpi(x) / cospi(x); }
inline float step(float edge, float x) { return x < edge ? 0.0f : 1.0f; }
inline float smoothstep(float low, float high, float x) {
  const float t = saturate((x - low) / (high - low));
  return t * t * (3.0f - 2.0f * t);
}
}  // namespace precise

namespace fast = precise;

namespace metal {
using namespace precise;
namespace fast = precise;
namespace precise = ops::precise;
}  // namespace metal

using precise::clamp, precise::fract, precise::mix;
using precise::saturate, precise::select, precise::sign, precise::smoothstep, precise::step;

}  // namespace ops
