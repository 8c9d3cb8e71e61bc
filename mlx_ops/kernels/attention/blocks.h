// The blocks that a tile must visit. All threads of a threadgroup find the same ones.
#pragma once

#include "problem.h"
#include "segments.h"

namespace ops {

struct Block {
  int index;
  bool mixed;  // whether the ids of its columns must be compared with those of the rows
};

// Gives all lanes a word in which bit n is the vote of lane n.
inline uint ballot(bool vote, Place place) {
  uint bits = uint(vote) << place.lane;
  UNROLL for (ushort distance = 1; distance < 32; distance *= 2) bits |= simd_shuffle_xor(bits, distance);
  return bits;
}

template <typename C>
struct Blocks {
  Span span;

  // With segments, the lanes test 32 blocks at once, from `tested` on.
  int tested;
  uint wanted, unmixed;

  inline void begin(Span candidates) thread { span = candidates, tested = span.begin - 32; }

  // The first block to visit from `index` on. If there is none, its index is at least span.end.
  template <typename Args>
  inline Block from(int index, thread const Args& args, Problem<C> problem, Place place) thread {
    if (!C::SEGMENTS) return {index, false};
    for (; index < span.end; index = tested + 32) {
      if (index >= tested + 32) test(index, args, problem, place);
      const uint ahead = wanted >> (index - tested);
      if (ahead == 0) continue;
      index += ctz(int(ahead));
      return {index, (unmixed >> (index - tested) & 1) == 0};
    }
    return {index, false};
  }

  template <typename Args>
  inline void test(int first, thread const Args& args, Problem<C> problem, Place place) thread {
    const int64_t tiles = pieces(problem.rows(), C::ROWS), blocks = pieces(problem.columns(), C::BLOCK);
    Summary<typename C::Id> rows, columns;
    rows.read(args.row_summaries, problem.batch * tiles + problem.tile);
    columns.read(args.column_summaries, problem.batch * blocks + least(first + place.lane, span.end - 1));
    tested = first;
    wanted = ballot(rows.may_share_an_id(columns), place);
    unmixed = ballot(rows.is_one_segment_with(columns), place);
  }
};

}  // namespace ops
