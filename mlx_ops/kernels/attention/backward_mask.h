// The gradient of an additive mask. A threadgroup takes a tile and a block of the mask, and sums
// over each axis along which the mask is broadcast. Heads are not grouped here.
//
// For a mask of one row the result still has ROWS rows, and for one of one column BLOCK columns.
// The caller sums those.
#pragma once

#include "score_gradients.h"

namespace ops {

// Takes the next axis from a threadgroup's number: one of `count` places, or all if `summed`.
inline Span take_axis(thread uint& index, int count, bool summed) {
  if (summed) return {0, count};
  const int own = index % uint(count);
  index /= uint(count);
  return {own, own + 1};
}

template <typename C, typename Args>
inline void add_mask_gradient(thread Accumulator<C::BLOCK>& total, thread const Args& args, Problem<C> problem,
                              Span blocks, Place place, threadgroup uint* memory) {
  typedef typename Tiles<C>::ResidentKeySized Queries;
  typedef typename Tiles<C>::ResidentValueSized Cotangents;
  enum { RESIDENT_WORDS = Queries::WORDS + Cotangents::WORDS };
  static_assert(RESIDENT_WORDS + Pipeline<C, Args>::WORDS == C::MEMORY_WORDS, "the layout is not the one planned");
  const Span visible = problem.visible_blocks();
  if (blocks.begin >= visible.end || blocks.end <= visible.begin) return;

  Queries q = {memory};
  Cotangents cotangent = {memory + Queries::WORDS};
  q.start_load(query_input<C::KEY_SIZE>(problem, args.q, args.q_strides), problem.first_row(), place);
  cotangent.start_load(query_input<C::VALUE_SIZE>(problem, args.cotangent, args.cotangent_strides), problem.first_row(), place);
  Pipeline<C, Args> pipeline = {args, problem, place, memory + RESIDENT_WORDS};
  pipeline.begin({clamped(visible.begin, blocks.begin, blocks.end), least(visible.end, blocks.end)});
  Mask<C> mask = {problem, place};
  mask.begin(args);
  RowStatistics statistics;
  statistics.begin(args, mask);

  for (; pipeline.wait(); pipeline.advance()) {
    const Stage<C> stage = pipeline.stage();
    Accumulator<C::BLOCK> p, to_scores;
    multiply_transposed(p, q, stage.key_sized, place);
    multiply_transposed(to_scores, cotangent, stage.value_sized, place);
    pipeline.prefetch();
    finish_products(p);
    finish_products(to_scores);
    score_gradients<true>(p, to_scores, args, mask, pipeline.block, statistics);
    EACH_ELEMENT(C::BLOCK, i, r, c) total.at[i][r][c] += to_scores.at[i][r][c];
  }
}

template <typename C, typename Args>
inline void attention_backward_mask(thread const Args& args, Place place, threadgroup uint* memory) {
  Problem<C> problem;
  problem.begin(args);
  const bool one_batch = args.one_batch, one_head = args.one_head, one_row = args.one_row, one_column = args.one_column;
  uint index = place.group();
  const Span blocks = take_axis(index, pieces(problem.keys, C::BLOCK), one_column);
  const Span tiles = take_axis(index, pieces(problem.queries, C::ROWS), one_row);
  const int64_t matrix = index;
  const Span heads = take_axis(index, problem.heads, one_head), batches = take_axis(index, problem.batches, one_batch);
  if (index > 0) return;

  Accumulator<C::BLOCK> total;
  total.clear();
  for (problem.batch = batches.begin; problem.batch < batches.end; ++problem.batch) {
    for (problem.head = heads.begin; problem.head < heads.end; ++problem.head) {
      problem.kv_head = quotient(problem.head, quotient(problem.heads, problem.kv_heads));
      for (problem.tile = tiles.begin; problem.tile < tiles.end; ++problem.tile) {
        add_mask_gradient(total, args, problem, blocks, place, memory);
      }
    }
  }

  const int rows = one_row ? C::ROWS : problem.queries, columns = one_column ? C::BLOCK : problem.keys;
  EACH_ELEMENT(C::BLOCK, i, r, c) {
    const int row = tiles.begin * C::ROWS + lane_row(place) + 8 * r;
    const int column = blocks.begin * C::BLOCK + lane_column(place) + 8 * i + c;
    if (row < rows && column < columns) store_one(args.to_mask + ((matrix * rows + row) * columns + column), total.at[i][r][c]);
  }
}

}  // namespace ops
