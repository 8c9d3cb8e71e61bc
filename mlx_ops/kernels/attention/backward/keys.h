// The gradients of the keys and values. A threadgroup takes a tile of keys, and walks over the
// query rows, so its scores are transposed.
//
// For wide heads the two gradients do not fit in the registers together. Then one launch has
// only MAKES_DK set, and another only MAKES_DV.
#pragma once

#include "score_gradients.h"

namespace ops {

template <typename C, typename Args>
inline void attention_backward_keys(thread const Args& args, Place place, threadgroup uint* memory) {
  typedef typename Tiles<C>::ResidentKeySized Keys;
  typedef typename Tiles<C>::ResidentValueSized Values;
  enum { RESIDENT_WORDS = Keys::WORDS + (C::MAKES_DK ? Values::WORDS : 0) };
  Problem<C> problem;
  problem.begin(args);
  if (!problem.locate(place.group(), 1)) return;

  Keys k = {memory};
  Values v = {memory + Keys::WORDS};
  start_block(k, key_input<C::KEY_SIZE>(problem, args.k, args.k_strides), problem.tile, place);
  if (C::MAKES_DK) start_block(v, key_input<C::VALUE_SIZE>(problem, args.v, args.v_strides), problem.tile, place);
  const Stages<C> stages = stages_in<C, RESIDENT_WORDS>(memory);
  auto pipeline =
      attention_pipeline(query_loader(stages, args, problem, place), problem.visible_blocks(), args, problem, place);
  pipeline.begin();
  Mask<C> mask = {problem, place};
  mask.begin(args);
  Accumulator<C::KEY_COLUMNS> dk;
  Accumulator<C::VALUE_COLUMNS> dv;
  dk.clear();
  dv.clear();

  EACH_BLOCK(C, pipeline) {
    clear_unseen(stages, pipeline.stage, pipeline.block, mask, args);
    const auto q = stages.key_sized.at(pipeline.stage);
    const auto cotangent = stages.value_sized.at(pipeline.stage);
    Accumulator<C::BLOCK> p, ds;
    multiply(p, k, transposed(q), place);
    if (C::MAKES_DK) multiply(ds, v, transposed(cotangent), place);
    else ds.clear();
    pipeline.prefetch();
    ColumnStatistics<C> statistics;
    statistics.begin(stages.statistics(pipeline.stage), place);
    if (C::MAKES_DK) finish_earlier_products(p);
    else finish_products(p);
    score_gradients<false>(p, ds, args, mask, pipeline.block, statistics);
    if (C::MAKES_DV) multiply_add(dv, p, cotangent, place);
    if (C::MAKES_DK) multiply_add(dk, ds, q, place);
    if (C::MAKES_DV) finish_products(dv);
    if (C::MAKES_DK) finish_products(dk);
  }

  dk.scale(args.scale);
  store_result<C>(dk, key_output<C::KEY_SIZE>(problem, args.dk), problem.first_row(), memory, place);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  store_result<C>(dv, key_output<C::VALUE_SIZE>(problem, args.dv), problem.first_row(), memory, place);
}

}  // namespace ops
