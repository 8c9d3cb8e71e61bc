// What the functions of a caller see: `score_mod`, and the `mask_mod` of a block mask.
//
// ops/attention/variants/functions.py writes a struct for each, which the kernel knows as C::ScoreMod and C::MaskMod.
#pragma once

#include "problem.h"

namespace ops {

// The batch row, query head, query and key of a score.
struct Position {
  int b, h, i, j;
};

// A launch may take a region of a call, and the call may have dropped the keys before its window.
template <typename C, typename Args>
inline Position position_of(Problem<C> problem, thread const Args& args, int row, int column) {
  const uint query_row = C::BY_KEYS ? column : row;
  return {problem.batch, problem.head + int(query_row % C::GROUP), int(args.first_query) + int(query_row / C::GROUP),
          int(args.dropped_keys) + int(args.first_key) + (C::BY_KEYS ? row : column)};
}

struct NoMaskMod {
  template <typename Args>
  static inline bool value(thread const Args&, Position) {
    return true;
  }
};

struct NoScoreMod {
  template <typename Args>
  static inline float value(thread const Args&, Position, float score) {
    return score;
  }

  // The gradient of `score`, from that of value().
  template <typename Args>
  static inline float gradient(thread const Args&, Position, float, float cotangent) {
    return cotangent;
  }
};

}  // namespace ops
