// What every row op shares: the first step (scale, cap, mask) and the online sum.
//
// A row op is a file in rows/ that defines
//   Row                                      its values for one row
//   begin(args, index) -> Row                reads them
//   add(partial, row, score, column, e)      if EXTRAS: adds to its own sums; e = exp(z - partial.top)
//   finish(args, row, total, index, writes)  uses the row's sums; one thread `writes` row outputs
//   result(row, score, column) -> float      if WRITES: the element of `out`
// Of its EXTRAS sums the first WEIGHTED carry a factor e, and are rescaled as `sum` is.

namespace ops {

#define LARGEST 3.40282347e38f

struct Scaling {
  float scale, cap, inverse_cap;
};

struct Score {
  float z;      // after scale, cap and mask
  float slope;  // d z / d x
  float other;  // the same element of the second array, if the op has one
};

// `top` is the largest z so far, held within +-LARGEST so that z - top is never
// inf - inf: then nothing but -inf leaves sum == 0, +inf makes it inf, and NaN makes it NaN.
struct Partial {
  float top;
  float sum;  // of exp(z - top)
#if EXTRAS
  float extra[EXTRAS];
#endif
};

template <typename Args>
inline Scaling scaling_of(thread const Args& args) {
  const Scaling scaling = {args.settings[0], args.settings[1], args.settings[2]};
  return scaling;
}

inline float exponential(float x) { return two_to(x * 1.44269504f); }

inline Score hidden_score() {
  const Score score = {-INFINITY, 0.0f, 0.0f};
  return score;
}

// Whether the cap may be off by 2e-5, which is far below the last bit of a half-type score.
inline bool is_rough(Scaling scaling) { return CAPPED && sizeof(X) == 2 && scaling.cap <= 64.0f; }

inline Score score_of(Scaling scaling, bool rough, float x, float other) {
  Score score = {rounded_product(x, scaling.scale), scaling.scale, other};
#if CAPPED
  const Capped result = rough ? roughly_capped(x, scaling.cap, scaling.scale * scaling.inverse_cap)
                              : capped(score.z, scaling.cap, scaling.inverse_cap);
  score.z = result.value;
  score.slope *= result.slope;
#endif
#if TO_MASK  // the gradient is taken with respect to an added mask
  score.slope = 1.0f;
#endif
  return score;
}

inline Score masked(Score score, bool keep) {
  if (!keep) score = hidden_score();
  return score;
}

template <typename T>
inline Score masked(Score score, T bias) {
  score.z += float(bias);
  return score;
}

inline Partial empty_partial() {
  const Partial partial = {-LARGEST};
  return partial;
}

inline void raise_top(thread Partial& partial, float top) {
  top = fmin(fmax(top, partial.top), LARGEST);
  const float correction = exponential(partial.top - top);
  partial.top = top;
  partial.sum *= correction;
#if WEIGHTED
  UNROLL for (int k = 0; k < WEIGHTED; ++k) partial.extra[k] *= correction;
#endif
}

inline void merge(thread Partial& partial, Partial more) {
  raise_top(partial, more.top);
  raise_top(more, partial.top);
  partial.sum += more.sum;
#if EXTRAS
  UNROLL for (int k = 0; k < EXTRAS; ++k) partial.extra[k] += more.extra[k];
#endif
}

template <typename T>
inline void store_one(device T* to, float value) { *to = T(value); }

// Partials pass through memory as runs of floats.
#define PARTIAL_FLOATS (2 + EXTRAS)

template <typename Pointer>
inline void put_partial(Pointer to, Partial partial) {
  to[0] = partial.top, to[1] = partial.sum;
#if EXTRAS
  UNROLL for (int k = 0; k < EXTRAS; ++k) to[2 + k] = partial.extra[k];
#endif
}

template <typename Pointer>
inline Partial get_partial(Pointer from) {
  Partial partial = {from[0], from[1]};
#if EXTRAS
  UNROLL for (int k = 0; k < EXTRAS; ++k) partial.extra[k] = from[2 + k];
#endif
  return partial;
}

// 1 / sum. A row that a mask has emptied gets 0; one that holds +inf, NaN.
inline float normaliser(float sum) {
  return (MASK || CAUSAL) && sum == 0.0f ? 0.0f : sum == INFINITY ? NAN : 1.0f / sum;
}

}  // namespace ops
