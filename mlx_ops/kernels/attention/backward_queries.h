// The gradient of the queries. A threadgroup takes a tile of query rows, and walks over the keys.
//
// This and backward_keys.h each make the scores again. One kernel for both would need atomic
// additions, whose order changes from run to run.
#pragma once

#include "score_gradients.h"

namespace ops {

template <typename C, typename Args>
inline void attention_backward_queries(thread const Args& args, Place place, threadgroup uint* memory) {
  typedef typename Tiles<C>::ResidentKeySized Queries;
  typedef typename Tiles<C>::ResidentValueSized Cotangents;
  enum { RESIDENT_WORDS = Queries::WORDS + Cotangents::WORDS };
  static_assert(RESIDENT_WORDS + Pipeline<C, Args>::WORDS == C::MEMORY_WORDS, "the layout is not the one planned");
  Problem<C> problem;
  problem.begin(args);
  if (!problem.locate(place.group(), 1)) return;

  Queries q = {memory};
  Cotangents cotangent = {memory + Queries::WORDS};
  q.start_load(query_input<C::KEY_SIZE>(problem, args.q, args.q_strides), problem.first_row(), place);
  cotangent.start_load(query_input<C::VALUE_SIZE>(problem, args.cotangent, args.cotangent_strides), problem.first_row(), place);
  Pipeline<C, Args> pipeline = {args, problem, place, memory + RESIDENT_WORDS};
  pipeline.begin(problem.visible_blocks());
  Mask<C> mask = {problem, place};
  mask.begin(args);
  RowStatistics statistics;
  statistics.begin(args, mask);
  Accumulator<C::KEY_COLUMNS> to_q;
  to_q.clear();

  for (; pipeline.wait(); pipeline.advance()) {
    const Stage<C> stage = pipeline.stage();
    Accumulator<C::BLOCK> p, to_scores;
    multiply_transposed(p, q, stage.key_sized, place);
    multiply_transposed(to_scores, cotangent, stage.value_sized, place);
    pipeline.prefetch();
    finish_products(p);
    finish_products(to_scores);
    score_gradients<false>(p, to_scores, args, mask, pipeline.block, statistics);
    multiply_add(to_q, to_scores, stage.key_sized, place);
    finish_products(to_q);
  }

  UNROLL for (int r = 0; r < LANE_ROWS; ++r) to_q.scale_row(r, args.scale);
  store_fragments(to_q, query_output<C::KEY_SIZE>(problem, args.to_q), mask.row(0), lane_column(place));
}

}  // namespace ops
