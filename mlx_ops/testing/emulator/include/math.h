// Metal's math functions, on libm. There is no erf, expm1 or log1p, as in MSL.
#pragma once

#define EXACT(f) f(ceil) f(fabs) f(floor) f(rint) f(round) f(sqrt) f(trunc)
#define ROUNDED(f) f(acos) f(acosh) f(asin) f(asinh) f(atan) f(atanh) f(cos) f(cosh) f(exp2) f(exp10) \
  f(log) f(log2) f(log10) f(sin) f(sinh) f(tan)
#define BINARY(f) f(atan2) f(copysign) f(fdim) f(fmax) f(fmin) f(pow)
#define ONE(name) inline float name(float x) { return __builtin_##name##f(x); }
#define TWO(name) inline float name(float x, float y) { return __builtin_##name##f(x, y); }

// A function of halves, or of each element of vectors, by way of that of floats.
#define IF_HALF template <typename T, enable_if_t<is_same_v<T, half>, int> = 0>
#define WIDER_ONE(name)                                                           \
  IF_HALF inline T name(T x) { return T(name(float(x))); }                        \
  template <typename T, int N> inline vec<T, N> name(vec<T, N> x) {               \
    for (int i = 0; i < N; ++i) x[i] = name(T(x[i]));                             \
    return x;                                                                     \
  }
#define WIDER_TWO(name)                                                           \
  IF_HALF inline T name(T x, T y) { return T(name(float(x), float(y))); }         \
  template <typename T, int N, typename Y> inline vec<T, N> name(vec<T, N> x, Y y) { \
    const vec<T, N> each = y;                                                     \
    for (int i = 0; i < N; ++i) x[i] = name(T(x[i]), T(each[i]));                 \
    return x;                                                                     \
  }
#define WIDER                                                                     \
  EXACT(WIDER_ONE) ROUNDED(WIDER_ONE) BINARY(WIDER_TWO) WIDER_TWO(max) WIDER_TWO(min) \
  WIDER_ONE(abs) WIDER_ONE(exp) WIDER_ONE(rsqrt) WIDER_ONE(tanh)                  \
  template <typename T, int N> inline vec<T, N> fma(vec<T, N> a, vec<T, N> b, vec<T, N> c) { return a * b + c; } \
  template <typename T, int N, typename B> inline vec<T, N> clamp(vec<T, N> x, B low, B high) { return min(max(x, low), high); }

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

#define IF_INTEGER template <typename T, enable_if_t<is_integral_v<T>, int> = 0>
// Metal has an overload of these for each type, so a call that mixes types is ambiguous.
#define ORDERED(T)                                             \
  inline T max(T a, T b) { return a > b || b != b ? a : b; }   \
  inline T min(T a, T b) { return a < b || b != b ? a : b; }   \
  inline T clamp(T x, T low, T high) { return min(max(x, low), high); }
ORDERED(char) ORDERED(int8_t) ORDERED(uchar) ORDERED(short) ORDERED(ushort) ORDERED(int) ORDERED(uint)
ORDERED(long) ORDERED(ulong) ORDERED(half)
#undef ORDERED
IF_INTEGER inline T abs(T x) { return x < 0 ? -x : x; }
IF_INTEGER inline T popcount(T x) { return __builtin_popcountl(ulong(x) << (64 - 8 * sizeof(T))); }
IF_INTEGER inline T ctz(T x) { return x == 0 ? 8 * sizeof(T) : __builtin_ctzl(ulong(x)); }
IF_INTEGER inline T clz(T x) { return x == 0 ? 8 * sizeof(T) : __builtin_clzl(ulong(x) << (64 - 8 * sizeof(T))); }
IF_INTEGER inline T select(T no, T yes, bool which) { return which ? yes : no; }

namespace precise {
COMMON ONE(exp) ONE(tanh) TWO(fmod)
inline float powr(float x, float y) { return pow(x, y); }
inline float divide(float a, float b) { return a / b; }
inline float sinpi(float x) { return sin((x - rint(x)) * M_PI_F) * (fmod(rint(x), 2.0f) == 0.0f ? 1.0f : -1.0f); }
inline float cospi(float x) { return sinpi(0.5f - fabs(fmod(x, 2.0f))); }
inline float tanpi(float x) { return sinpi(x) / cospi(x); }
WIDER
}
namespace fast { FAST WIDER }
FAST WIDER  // an unqualified name may be the fast form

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

// The compiler builtins behind MLX's overloads for bfloat. The last argument asks for fast math.
#define BUILTIN_ONE(name) inline float __metal_##name(float x, bool fast) { return fast ? metal::fast::name(x) : metal::precise::name(x); }
#define BUILTIN_TWO(name) inline float __metal_##name(float x, float y, bool) { return metal::precise::name(x, y); }
EXACT(BUILTIN_ONE) ROUNDED(BUILTIN_ONE) BINARY(BUILTIN_TWO)
BUILTIN_ONE(cospi) BUILTIN_ONE(exp) BUILTIN_ONE(fract) BUILTIN_ONE(rsqrt) BUILTIN_ONE(sinpi) BUILTIN_ONE(tanh)
BUILTIN_ONE(tanpi) BUILTIN_TWO(divide) BUILTIN_TWO(fmod) BUILTIN_TWO(powr)
inline float __metal_fma(float a, float b, float c) { return metal::fma(a, b, c); }

// These are only declared. A kernel that calls one fails to load, with an error that names it.
#define BUILTIN(name) template <typename T, typename... More> T __metal_##name(T, More...);
BUILTIN(fmax3) BUILTIN(fmedian3) BUILTIN(fmin3) BUILTIN(frexp) BUILTIN(ldexp) BUILTIN(nextafter)

#undef EXACT
#undef ROUNDED
#undef BINARY
#undef ONE
#undef TWO
#undef COMMON
#undef FAST
#undef BUILTIN
#undef BUILTIN_ONE
#undef BUILTIN_TWO
#undef IF_HALF
#undef IF_INTEGER
#undef WIDER
#undef WIDER_ONE
#undef WIDER_TWO
