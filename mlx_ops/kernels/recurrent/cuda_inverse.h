// invert(), as chunk.h describes it, unrolled whole so that a column stays in one thread's registers.
#pragma once

#include "chunk.h"

namespace ops {

// Finds one column of T, whose rows before FIRST are 0.
template <int FIRST, typename T>
inline void solve_column(threadgroup uint* system, int column, float beta, device T* to) {
  float x[CHUNK_TOKENS] = {};
  UNROLL
  for (int i = FIRST; i < CHUNK_TOKENS; ++i) {
    float sums[2] = {i == column ? beta : 0.0f, 0.0f};
    UNROLL
    for (int first = FIRST; first < i; first += 4) {
      Pack<float, 4> four;
      load_copied(four, system + (i * SYSTEM_PITCH + first));
      UNROLL
      for (int j = first; j < first + 4; ++j) {
        if (j < i) sums[j % 2] -= element(four, j - first) * x[j];
      }
    }
    x[i] = sums[0] + sums[1];
  }
  UNROLL
  for (int i = 0; i < CHUNK_TOKENS; ++i) to[i * CHUNK_TOKENS + column] = T(x[i]);
}

template <typename T>
inline void invert(threadgroup uint* system, float beta, device T* to, Place place) {
  if (place.simdgroup == 0) solve_column<0>(system, place.index(), beta, to);
  if (place.simdgroup == 1) solve_column<32>(system, place.index(), beta, to);
}

}  // namespace ops
