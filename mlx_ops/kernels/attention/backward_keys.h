// The gradients of the keys and values. A threadgroup takes a tile of keys, and walks over the
// query rows, so its scores are transposed.
//
// For wide heads the two gradients do not fit in the registers together. Then one launch has
// only TO_K set, and another only TO_V.
#pragma once

#include "score_gradients.h"

namespace ops {

template <typename Fragments, int WIDTH>
inline void store_fragments(thread const Fragments&, DeviceMatrix<Absent, 1, WIDTH>, int, int) {}

template <typename C, typename Args>
inline void attention_backward_keys(thread const Args& args, Place place, threadgroup uint* memory) {
  typedef typename Tiles<C>::ResidentKeySized Keys;
  typedef typename Tiles<C>::ResidentValueSized Values;
  enum { RESIDENT_WORDS = Keys::WORDS + (C::TO_K ? Values::WORDS : 0) };
  static_assert(RESIDENT_WORDS + Pipeline<C, Args>::WORDS == C::MEMORY_WORDS, "the layout is not the one planned");
  Problem<C> problem;
  problem.begin(args);
  if (!problem.locate(place.group(), 1)) return;

  Keys k = {memory};
  Values v = {memory + Keys::WORDS};
  k.start_load(key_input<C::KEY_SIZE>(problem, args.k, args.k_strides), problem.first_row(), place);
  if (C::TO_K) v.start_load(key_input<C::VALUE_SIZE>(problem, args.v, args.v_strides), problem.first_row(), place);
  Pipeline<C, Args> pipeline = {args, problem, place, memory + RESIDENT_WORDS};
  pipeline.begin(problem.visible_blocks());
  Mask<C> mask = {problem, place};
  mask.begin(args);
  Accumulator<C::KEY_COLUMNS> to_k;
  Accumulator<C::VALUE_COLUMNS> to_v;
  to_k.clear();
  to_v.clear();

  for (; pipeline.wait(); pipeline.advance()) {
    const Stage<C> stage = pipeline.stage();
    const auto q = stage.key_sized;
    const auto cotangent = stage.value_sized;
    const ColumnStatistics statistics = {stage.statistics + STATISTICS * lane_column(place)};
    Accumulator<C::BLOCK> p, to_scores;
    multiply_transposed(p, k, q, place);
    if (C::TO_K) multiply_transposed(to_scores, v, cotangent, place);
    else to_scores.clear();
    pipeline.prefetch();
    finish_products(p);
    if (C::TO_K) finish_products(to_scores);
    score_gradients<false>(p, to_scores, args, mask, pipeline.block, statistics);
    if (C::TO_V) multiply_add(to_v, p, cotangent, place);
    if (C::TO_K) multiply_add(to_k, to_scores, q, place);
    if (C::TO_V) finish_products(to_v);
    if (C::TO_K) finish_products(to_k);
  }

  UNROLL for (int r = 0; r < LANE_ROWS; ++r) to_k.scale_row(r, args.scale);
  store_fragments(to_k, key_output<C::KEY_SIZE>(problem, args.to_k), mask.row(0), lane_column(place));
  store_fragments(to_v, key_output<C::VALUE_SIZE>(problem, args.to_v), mask.row(0), lane_column(place));
}

}  // namespace ops
