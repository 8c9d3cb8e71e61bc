// The blocks that a tile must visit. All threads of a threadgroup find the same ones.
#pragma once

#include "problem.h"
#include "segments.h"

namespace ops {

struct ScoreBlock {
  int index;
  bool mixed;  // whether the ids of its columns must be compared with those of the rows
};

// Gives all lanes a word in which bit n is the vote of lane n.
inline uint ballot(bool vote) { return uint(uint64_t(simd_ballot(vote))); }

// As EveryBlock in matrix/pipeline.h, but it skips the blocks that share no segment with the tile.
template <typename C, typename Args>
struct VisitedBlocks {
  typedef ScoreBlock Block;
  thread const Args& args;
  Problem<C> problem;
  Place place;
  Span span;

  // With segments, the lanes test 32 blocks at once, from `tested` on.
  int tested;
  uint wanted, unmixed;

  inline Block from(int index) thread {
    if (!C::SEGMENTS) return {index, false};
    for (; index < span.end; index = tested + 32) {
      if (index >= tested + 32) test(index);
      const uint ahead = wanted >> (index - tested);
      if (ahead == 0) continue;
      index += ctz(int(ahead));
      return {index, (unmixed >> (index - tested) & 1) == 0};
    }
    return {index, false};
  }

  inline void test(int first) thread {
    const int64_t tiles = pieces(problem.rows(), C::ROWS), blocks = pieces(problem.columns(), C::BLOCK);
    Summary<typename C::Id> rows, columns;
    rows.read(args.row_summaries, problem.batch * tiles + problem.tile);
    columns.read(args.column_summaries, problem.batch * blocks + least(first + place.lane, span.end - 1));
    tested = first;
    const auto rule = id_rule<C>(args);
    wanted = ballot(C::BY_KEYS ? rule.may_see(columns, rows) : rule.may_see(rows, columns));
    unmixed = ballot(C::BY_KEYS ? rule.sees_all(columns, rows) : rule.sees_all(rows, columns));
  }
};

// Those of the `candidates` that the tile must visit.
template <typename C, typename Args>
inline VisitedBlocks<C, Args> visited_blocks(Span candidates, thread const Args& args, Problem<C> problem, Place place) {
  return {args, problem, place, candidates, candidates.begin - 32};
}

// A pipeline over them.
template <typename Loader, typename C, typename Args>
inline auto attention_pipeline(Loader loader, Span candidates, thread const Args& args, Problem<C> problem, Place place) {
  return make_pipeline<C::STAGES>(loader, visited_blocks(candidates, args, problem, place), place);
}

}  // namespace ops
