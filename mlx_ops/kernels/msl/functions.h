// The functions that a map's expression may call. Each keeps its relative
// accuracy over the whole line. The polynomials are minimax fits on the stated ranges.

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
using precise::exp;
using precise::exp10;
using precise::exp2;
using precise::log;
using precise::log10;
using precise::log2;
using precise::pow;
using precise::rsqrt;
using precise::sin;
using precise::sinh;
using precise::sqrt;
using precise::tan;

// With one overload each, max(x, 0) is not ambiguous.
inline float max(float a, float b) { return fmax(a, b); }
inline float min(float a, float b) { return fmin(a, b); }

inline float tanh(float x) { return capped(x, 1.0f, 1.0f).value; }

// Unlike clamp, keeps NaN.
inline float between(float x, float low, float high) { return x < low ? low : x > high ? high : x; }

// exp(x) - 1 = 2^k * (1 + p) - 1, with p = expm1(x - k ln 2) fitted on +-0.35.
inline float expm1(float x) {
  const float bounded = between(x, -20.0f, 89.0f);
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
  const float lost = u > 0.0f && u < 1e8f ? (x - (u - 1.0f)) * inverse(u) : 0.0f;
  return copysign(precise::log(u) + lost, x);
}

// Forms for results of 11 bits or fewer, within 2e-5: the library's would outlast the memory traffic.
#define HALF_RESULT (sizeof(Stored) == 2)

inline float rough_log(float x) { return 0.693147181f * log_two(x); }

inline float rough_log1p(float x) {
  return fabs(x) < 0.03f ? x * fma(x, fma(x, 0.333333333f, -0.5f), 1.0f) : rough_log(1.0f + x);
}

inline float rough_asinh(float x) {
  const float a = fabs(x), square = fma(a, a, 1.0f);
  const float far_out = rough_log(a > 1e9f ? a : fma(square, rsqrt(square), a)) + (a > 1e9f ? 0.693147181f : 0.0f);
  return copysign(a < 0.03f ? a * fma(a * a, -0.166666667f, 1.0f) : far_out, x);
}

inline float rough_acosh(float x) {
  return x < 1.0f ? NAN : rough_log(x > 1e9f ? x : x + sqrt(fma(x, x, -1.0f))) + (x > 1e9f ? 0.693147181f : 0.0f);
}

inline float rough_atanh(float x) {
  const float a = fabs(x);
  const float far_out = a > 1.0f ? NAN : 0.5f * rough_log((1.0f + a) * inverse(1.0f - a));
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
  return copysign(a < 1.0f ? fma(a, p, a) : 1.0f - two_to(q), x);
}

// An activation's value and derivative. The compiler drops whichever goes unused.
struct Activation {
  float value;
  float slope;
};

// exp(-a) as the product of two factors, to be multiplied in one after the other:
// a result can be a normal number where the exponential alone would flush to zero.
struct Decay {
  float first, second;
};

inline Decay rough_decay(float a, float rate) {
  const float root = two_to(a * (-0.5f * rate));
  const Decay decay = {root, root};
  return decay;
}

inline Decay decay_of(float a) {
  if (HALF_RESULT) return rough_decay(a, 1.44269504f);
  const Decay decay = {exp(a > 64.0f ? 32.0f - a : -a), a > 64.0f ? 1.26641655e-14f : 1.0f};
  return decay;
}

// x * sigmoid(w) and its derivative, for e = exp(-|w|) and rate = x * dw/dx. w has the sign of `side`.
inline Activation logistic_gate(float x, float side, Decay e, float rate) {
  const float r = inverse(fma(e.first, e.second, 1.0f));
  const float first = side < 0.0f ? e.first : 1.0f, second = side < 0.0f ? e.second : 1.0f;
  const Activation result = {x * r * first * second, fma(rate * e.first * r, e.second * r, r * first * second)};
  return result;
}

inline Activation logistic(float x) {
  const Decay decay = decay_of(fabs(x));
  const float e = decay.first * decay.second, r = inverse(1.0f + e);
  const Activation result = {x < 0.0f ? e * r : r, e * r * r};
  return result;
}

inline float sigmoid(float x) { return logistic(x).value; }

inline Activation silu(float x) {
  const float b = between(x, -200.0f, 200.0f);
  return logistic_gate(x < -200.0f ? b : x, x, decay_of(fabs(b)), b);
}

// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel in the tail. w is 2u / ln 2.
inline Activation gelu_approx(float x) {
  const float b = between(x, -16.0f, 16.0f), b2 = b * b;
  const float w = b * fma(b2, 0.102943240f, 2.30220820f);
  return logistic_gate(x < -16.0f ? b : x, x, rough_decay(fabs(w), 1.0f), b * fma(b2, 0.214064449f, 1.59576912f));
}

// The normal tail beyond a is exp(-a^2 / 2) * t * P(t), t = 1 / (1 + 0.3 a), on [0, 15].
inline Activation gelu(float x) {
  const float a = fabs(x) > 16.0f ? 16.0f : fabs(x);
  const float t = inverse(fma(a, 0.3f, 1.0f));
  float p = fma(t, 0.0351784043f, -0.155141056f);
  p = fma(t, p, 0.202814221f);
  p = fma(t, p, -0.0504422933f);
  p = fma(t, p, 0.126857728f);
  p = fma(t, p, 0.100425653f);
  p = fma(t, p, 0.120672725f);
  p = fma(t, p, 0.119634531f) * t;
  const float root = two_to(a * a * -0.360673760f);
  const float tail = p * root, slope = fma(a, -0.398942280f, p) * root * root;
  const Activation left = {-a * tail * root, slope}, right = {x * fma(-tail, root, 1.0f), 1.0f - slope};
  return x < 0.0f ? left : right;
}

// Half to even at a multiple of 1 / unit (`finer`) or of unit.
inline float round_to(float x, float unit, bool finer) {
  const float steps = finer ? x * unit : x / unit, whole = rint(steps);
  if (!(fabs(steps) < 8388608.0f)) return x;
  return whole == 0.0f ? whole : finer ? whole / unit : whole * unit;
}

// The same for integers, exactly. A result beyond T's range wraps; unit 0 stands for 2^64 or more.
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
