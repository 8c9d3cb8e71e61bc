// The blocks that a tile must visit. All threads of a threadgroup find the same ones.
#pragma once

#include "problem.h"
#include "segments.h"

// The loop over a tile's blocks. Its body calls pipeline.prefetch() once.
#define EACH_BLOCK(C, pipeline) for (; pipeline.wait(); pipeline.advance())

// The thread's place, from which it finds its elements of a mask array.
#define PLACE_IN_MASK_ARRAY(place) (place)

namespace ops {

struct ScoreBlock {
  int index;
  bool mixed;     // whether the ids of its columns must be compared with those of the rows
  bool interior;  // whether all rows are known to see all its columns
};

// Gives all lanes a word in which bit n is the vote of lane n.
inline uint ballot(bool vote) { return uint(uint64_t(simd_ballot(vote))); }

// As EveryBlock in matrix/pipeline.h, but it skips the blocks that share no segment with the tile.
template <typename C, typename Args>
struct VisitedBlocks {
  typedef ScoreBlock Block;
  typedef typename C::Id Id;
  thread const Args& args;
  Problem<C> problem;
  Place place;
  Span span;

  // With segments, the lanes test 32 blocks at once, from `tested` on.
  int tested;
  uint wanted, unmixed;
  int run_end;  // The blocks between the last one found and this are all wanted and unmixed.

  inline Block from(int index) thread {
    if (!C::SEGMENTS || index < run_end) return {index, false};
    for (; index < span.end; index = tested + 32) {
      if (index >= tested + 32) test(index);
      const uint ahead = wanted >> (index - tested);
      if (ahead == 0) continue;
      index += ctz(int(ahead));
      run_end = index + 1 + ctz(int(~((wanted & unmixed) >> (index - tested) >> 1)));
      return {index, (unmixed >> (index - tested) & 1) == 0};
    }
    return {index, false};
  }

  // The summary of one of the pieces of SIZE into which `count` rows or columns are cut. Each stored id
  // stands for GROUP of those. Ids that rise need no stored summaries, since their ends tell all.
  template <int SIZE, int GROUP, typename Ids, typename Summaries>
  inline Summary<Id> summary_of(Ids ids, Summaries summaries, int piece, int count) const thread {
    Summary<Id> summary = {};
    if (C::SHARED_PROMPTS) {
      const int64_t origin = int64_t(not_hoisted(problem.batch)) * quotient(count, GROUP);
      summary.lowest = id_at<Id>(ids, origin + quotient(piece * SIZE, GROUP));
      summary.highest = id_at<Id>(ids, origin + quotient(minimum(piece * SIZE + SIZE, count) - 1, GROUP));
    } else {
      summary.read(summaries, int64_t(not_hoisted(problem.batch)) * ceil_div(count, SIZE) + piece);
    }
    return summary;
  }

  inline void test(int first) thread {
    const int block = minimum(first + place.lane, span.end - 1);
    const auto rows =
        summary_of<C::ROWS, Problem<C>::ROW_GROUP>(args.row_ids, args.row_summaries, problem.tile, problem.rows());
    const auto columns = summary_of<C::BLOCK, Problem<C>::COLUMN_GROUP>(args.column_ids, args.column_summaries, block,
                                                                        problem.columns());
    tested = first;
    const auto rule = id_rule<C>(args);
    wanted = ballot(C::BY_KEYS ? rule.may_see(columns, rows) : rule.may_see(rows, columns));
    unmixed = ballot(C::BY_KEYS ? rule.sees_all(columns, rows) : rule.sees_all(rows, columns));
  }
};

// The blocks among the `candidates` that the tile must visit.
template <typename C, typename Args>
inline VisitedBlocks<C, Args> visited_blocks(Span candidates, thread const Args& args, Problem<C> problem,
                                             Place place) {
  return {args, problem, place, candidates, candidates.begin - 32};
}

// A pipeline over them.
template <typename Loader, typename C, typename Args>
inline auto attention_pipeline(Loader loader, Span candidates, thread const Args& args, Problem<C> problem,
                               Place place) {
  return make_pipeline<C::STAGES>(loader, visited_blocks(candidates, args, problem, place), place);
}

}  // namespace ops
