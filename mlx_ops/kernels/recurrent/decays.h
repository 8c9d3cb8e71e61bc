// The products of a chunk's decays, if each head has one.
//
// They are multiplied out, with no logarithm and no division, so that a decay may be tiny or 0.
#pragma once

#include "chunk.h"

namespace ops {

struct Decays {
  enum { WORDS = 5 * CHUNK_TOKENS };
  threadgroup float* floats;

  // Each of these has a value for each token. A group is 8 tokens.
  inline threadgroup float* own() const thread { return floats; }
  inline threadgroup float* before() const thread { return floats + CHUNK_TOKENS; }
  inline threadgroup float* after() const thread { return floats + 2 * CHUNK_TOKENS; }
  inline threadgroup float* rest_of_group() const thread { return floats + 3 * CHUNK_TOKENS; }
  inline threadgroup float* whole_group() const thread { return floats + 4 * CHUNK_TOKENS; }

  inline float from_start(int token) const thread { return before()[token] * own()[token]; }

  // One simdgroup fills the tables. A barrier must follow.
  template <typename Args>
  inline void fill(thread const Args& args, Chunk chunk, int head, Place place) const thread {
    float total[2], earlier[2] = {1.0f, 1.0f}, later[2] = {1.0f, 1.0f};
    UNROLL
    for (int k = 0; k < 2; ++k) {
      const int token = 32 * k + place.lane;
      total[k] = token < chunk.length ? args.gamma[(chunk.first_token + token) * args.heads + head] : 1.0f;
    }
    UNROLL
    for (int k = 0; k < 2; ++k) {
      const int token = 32 * k + place.lane;
      own()[token] = total[k];
      UNROLL
      for (int distance = 1; distance < 32; distance *= 2) {
        if (distance == 8) rest_of_group()[token] = later[k], whole_group()[token] = total[k];
        const float other = simd_shuffle_xor(total[k], distance);
        if (place.lane & distance) earlier[k] *= other;
        else later[k] *= other;
        total[k] *= other;
      }
    }
    before()[place.lane] = earlier[0], before()[32 + place.lane] = earlier[1] * total[0];
    after()[place.lane] = later[0] * total[1], after()[32 + place.lane] = later[1];
  }

  // Element (i, j) is the product of the decays from token j + 1 to token i, and 0 above the diagonal.
  inline void between(thread Accumulator<CHUNK_TOKENS>& to, Place place) const thread {
    const int column = lane_column(place);
    UNROLL
    for (int r = 0; r < LANE_ROWS; ++r) {
      const int row = lane_row(place) + 8 * r, group = row >> 3, last = row & 7;
      float so_far = 1.0f, diagonal[2] = {column <= last ? 1.0f : 0.0f, column < last ? 1.0f : 0.0f};
      UNROLL
      for (int t = 0; t < 8; ++t) {
        const float decay = t <= last ? own()[8 * group + t] : 1.0f;
        so_far *= decay;
        UNROLL
        for (int c = 0; c < 2; ++c) diagonal[c] *= t > column + c ? decay : 1.0f;
      }
      UNROLL
      for (int i = CHUNK_TOKENS / 8 - 1; i >= 0; --i) {
        const float factor = i < group ? so_far : 0.0f;
        UNROLL
        for (int c = 0; c < 2; ++c)
          to.at[i][r][c] = i == group ? diagonal[c] : factor * rest_of_group()[8 * i + column + c];
        if (i < group) so_far *= whole_group()[8 * i];
      }
    }
  }
};

}  // namespace ops
