// Metal's math functions, on libm. There is no erf, expm1 or log1p, as in MSL.
#pragma once

#define EXACT(f) f(ceil) f(fabs) f(floor) f(rint) f(round) f(sqrt) f(trunc)
#define ROUNDED(f) f(acos) f(acosh) f(asin) f(asinh) f(atan) f(atanh) f(cos) f(cosh) f(exp2) f(exp10) \
  f(log) f(log2) f(log10) f(sin) f(sinh) f(tan)
#define BINARY(f) f(atan2) f(copysign) f(fdim) f(fmax) f(fmin) f(pow)
#define ONE(name) inline float name(float x) { return __builtin_##name##f(x); }
#define TWO(name) inline float name(float x, float y) { return __builtin_##name##f(x, y); }

// fmax, fmin, max and min drop NaN, as Metal's do.
#define COMMON                                                                           \
  EXACT(ONE) ROUNDED(ONE) BINARY(TWO)                                                    \
  inline float abs(float x) { return fabs(x); }                                          \
  inline float max(float a, float b) { return fmax(a, b); }                              \
  inline float min(float a, float b) { return fmin(a, b); }                              \
  inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }        \
  inline float rsqrt(float x) { return 1.0f / sqrt(x); }                                 \
  inline float fract(float x) { return fmin(x - floor(x), 0.99999994f); }                \
  inline float clamp(float x, float low, float high) { return fmin(fmax(x, low), high); } \
  inline float saturate(float x) { return clamp(x, 0.0f, 1.0f); }

// The fast forms have the faults of their usual formulas: most lose accuracy with |x|, divide
// fails on huge divisors, and tanh cancels near 0 and is NaN above about 44.
#define FAST                                                           \
  COMMON                                                               \
  inline float exp(float x) { return exp2(x * M_LOG2E_F); }            \
  inline float powr(float x, float y) { return exp2(y * log2(x)); }    \
  inline float divide(float a, float b) { return a * (1.0f / b); }     \
  inline float fmod(float a, float b) { return a - b * trunc(a / b); } \
  inline float sinpi(float x) { return sin(x * M_PI_F); }              \
  inline float cospi(float x) { return cos(x * M_PI_F); }              \
  inline float tanpi(float x) { return tan(x * M_PI_F); }              \
  inline float tanh(float x) { return (exp(2.0f * x) - 1.0f) / (exp(2.0f * x) + 1.0f); }

namespace metal {

namespace precise {
COMMON ONE(exp) ONE(tanh) TWO(fmod)
inline float powr(float x, float y) { return pow(x, y); }
inline float divide(float a, float b) { return a / b; }
inline float sinpi(float x) { return sin((x - rint(x)) * M_PI_F) * (fmod(rint(x), 2.0f) == 0.0f ? 1.0f : -1.0f); }
inline float cospi(float x) { return sinpi(0.5f - fabs(fmod(x, 2.0f))); }
inline float tanpi(float x) { return sinpi(x) / cospi(x); }
}
namespace fast { FAST }
FAST  // an unqualified name may be the fast form

inline int max(int a, int b) { return a > b ? a : b; }
inline int min(int a, int b) { return a < b ? a : b; }
inline bool isinf(float x) { return __builtin_isinf(x); }
inline bool isnan(float x) { return __builtin_isnan(x); }
inline bool isfinite(float x) { return __builtin_isfinite(x); }
inline bool signbit(float x) { return __builtin_signbit(x); }
inline float select(float no, float yes, bool which) { return which ? yes : no; }
inline float sign(float x) { return isnan(x) ? 0.0f : x == 0.0f ? x : copysign(1.0f, x); }
inline float mix(float a, float b, float t) { return a + (b - a) * t; }
inline float step(float edge, float x) { return x < edge ? 0.0f : 1.0f; }
inline float smoothstep(float low, float high, float x) {
  const float t = saturate((x - low) / (high - low));
  return t * t * (3.0f - 2.0f * t);
}

}  // namespace metal

// The compiler builtins behind MLX's bfloat overloads. Declared only: our kernels compute in float.
#define BUILTIN(name) template <typename T, typename... More> T __metal_##name(T, More...);
EXACT(BUILTIN) ROUNDED(BUILTIN) BINARY(BUILTIN)
BUILTIN(cospi) BUILTIN(divide) BUILTIN(exp) BUILTIN(fma) BUILTIN(fmax3) BUILTIN(fmedian3) BUILTIN(fmin3)
BUILTIN(fmod) BUILTIN(fract) BUILTIN(frexp) BUILTIN(ldexp) BUILTIN(nextafter) BUILTIN(powr) BUILTIN(rsqrt)
BUILTIN(sinpi) BUILTIN(tanh) BUILTIN(tanpi) BUILTIN(get_simdgroup_size)
BUILTIN(simd_broadcast) BUILTIN(simd_max) BUILTIN(simd_min) BUILTIN(simd_product) BUILTIN(simd_sum)
BUILTIN(simd_prefix_exclusive_product) BUILTIN(simd_prefix_exclusive_sum) BUILTIN(simd_xor)
BUILTIN(simd_prefix_inclusive_product) BUILTIN(simd_prefix_inclusive_sum) BUILTIN(simd_shuffle)
BUILTIN(simd_shuffle_and_fill_down) BUILTIN(simd_shuffle_and_fill_up) BUILTIN(simd_shuffle_down)
BUILTIN(simd_shuffle_rotate_down) BUILTIN(simd_shuffle_rotate_up) BUILTIN(simd_shuffle_up)
BUILTIN(simd_shuffle_xor)

#undef EXACT
#undef ROUNDED
#undef BINARY
#undef ONE
#undef TWO
#undef COMMON
#undef FAST
#undef BUILTIN
