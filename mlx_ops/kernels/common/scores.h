// The first step of every row op: scale, cap, mask.
#pragma once

#include "arguments.h"
#include "softcap.h"

namespace ops {

struct Score {
  float z;           // x after scale, cap and mask
  float derivative;  // of z with respect to x
  float y;           // the same element of the op's second array, or 0 if it has none
};

inline Score hidden_score() {
  const Score score = {-INFINITY, 0.0f, 0.0f};
  return score;
}

inline Score masked(Score score, Absent) { return score; }

inline Score masked(Score score, bool visible) {
  if (!visible) score = hidden_score();
  return score;
}

template <typename T>
inline Score masked(Score score, T bias) {
  score.z += float(bias);
  return score;
}

// X is the type of the input. With OF_MASK, derivatives are with respect to an added mask.
template <typename X, bool CAPPED, bool OF_MASK>
struct Scoring {
  float scale, cap, inverse_cap;

  template <typename Args>
  inline void begin(thread const Args& args) thread {
    scale = args.scale, cap = args.cap, inverse_cap = args.inverse_cap;
  }

  template <typename Args, typename I>
  inline void begin(thread const Args& args, I row) thread {
    begin(args);
  }

  // Stands for an element beyond the row.
  static inline Score hidden() { return hidden_score(); }

  // The fast cap may be off by 2e-5, which is far below the last bit of a half-type score.
  // It multiplies x by scale / cap, so that ratio must be well inside float's range.
  inline bool may_be_fast() const thread {
    const float rate = fabs(scale * inverse_cap);
    return CAPPED && sizeof(X) == 2 && cap <= 64.0f && rate > 1e-30f && rate < 1e30f;
  }

  inline Score score(bool fast, float x, float y) const thread {
    Score result = {rounded_product(x, scale), scale, y};
    if (CAPPED) {
      const Dual capped = fast ? fast_softcap(x, cap, scale * inverse_cap) : softcap(result.z, cap, inverse_cap);
      result.z = capped.value;
      result.derivative *= capped.derivative;
    }
    if (OF_MASK) result.derivative = 1.0f;
    return result;
  }

  inline Score score(float x, float y) const thread { return score(may_be_fast(), x, y); }
};

}  // namespace ops
