// The gradient of the queries. A threadgroup takes a tile of query rows, and walks over the keys.
//
// This and backward/keys.h each recompute the scores. One kernel for both would need atomic
// additions, whose order changes from run to run.
#pragma once

#include "score_gradients.h"

namespace ops {

template <typename C, typename Args>
inline void attention_backward_queries(thread const Args& args, Place place, threadgroup uint* memory) {
  typedef typename Tiles<C>::ResidentKeySized Queries;
  typedef typename Tiles<C>::ResidentValueSized Cotangents;
  enum { RESIDENT_WORDS = Queries::WORDS + Cotangents::WORDS };
  Problem<C> problem;
  problem.begin(args);
  if (!problem.locate(place.group(), 1)) return;

  Queries q = {memory};
  Cotangents cotangent = {memory + Queries::WORDS};
  start_block(q, query_input<C::KEY_SIZE>(problem, args.q, args.q_strides), problem.tile, place);
  start_block(cotangent, query_input<C::VALUE_SIZE>(problem, args.cotangent, args.cotangent_strides), problem.tile,
              place);
  const Stages<C> stages = stages_in<C, RESIDENT_WORDS>(memory);
  auto pipeline = attention_pipeline(key_loader(stages, args, problem, Absent(), place), problem.visible_blocks(), args,
                                     problem, place);
  pipeline.begin();
  Mask<C> mask = {problem, place};
  mask.begin(args);
  RowStatistics statistics;
  statistics.begin(args, mask);
  Accumulator<C::KEY_COLUMNS> dq;
  dq.clear();

  EACH_BLOCK(C, pipeline) {
    clear_unseen(stages, pipeline.stage, pipeline.block, mask, args);
    const auto k = stages.key_sized.at(pipeline.stage);
    const auto v = stages.value_sized.at(pipeline.stage);
    Accumulator<C::BLOCK> p, ds;
    multiply(p, q, transposed(k), place);
    multiply(ds, cotangent, transposed(v), place);
    pipeline.prefetch();
    finish_earlier_products(p);
    score_gradients<false>(p, ds, args, mask, pipeline.block, statistics);
    multiply_add(dq, ds, k, place);
    finish_products(dq);
  }

  dq.scale(args.scale);
  store_result<C>(dq, query_output<C::KEY_SIZE>(problem, args.dq), problem.first_row(), memory, place);
}

}  // namespace ops
