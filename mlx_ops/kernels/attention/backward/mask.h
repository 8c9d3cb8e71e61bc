// The gradient of an additive mask. A threadgroup takes a tile and a block of the mask, and sums
// over each axis along which the mask is broadcast. Heads are not grouped here.
//
// For a mask of one row the result still has ROWS rows, and for one of one column BLOCK columns.
// The caller sums those.
#pragma once

#include "score_gradients.h"

namespace ops {

// Decodes the next axis from a threadgroup's number. It gets one of `count` positions along that
// axis, or all of them if the axis is `summed`.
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
  const Span visible = problem.visible_blocks();
  if (blocks.begin >= visible.end || blocks.end <= visible.begin) return;

  Queries q = {memory};
  Cotangents cotangent = {memory + Queries::WORDS};
  start_block(q, query_input<C::KEY_SIZE>(problem, args.q, args.q_strides), problem.tile, place);
  start_block(cotangent, query_input<C::VALUE_SIZE>(problem, args.cotangent, args.cotangent_strides), problem.tile,
              place);
  const Stages<C> stages = stages_in<C, RESIDENT_WORDS>(memory);
  const Span own = {clamped(visible.begin, blocks.begin, blocks.end), minimum(visible.end, blocks.end)};
  auto pipeline = attention_pipeline(key_loader(stages, args, problem, Absent(), place), own, args, problem, place);
  pipeline.begin();
  Mask<C> mask = {problem, place};
  mask.begin(args);
  RowStatistics statistics;
  statistics.begin(args, mask);

  for (; pipeline.wait(); pipeline.advance()) {
    const auto k = stages.key_sized.at(pipeline.stage);
    const auto v = stages.value_sized.at(pipeline.stage);
    Accumulator<C::BLOCK> p, ds;
    multiply(p, q, transposed(k), place);
    multiply(ds, cotangent, transposed(v), place);
    pipeline.prefetch();
    finish_earlier_products(p);
    score_gradients<true>(p, ds, args, mask, pipeline.block, statistics);
    EACH_ELEMENT(C::BLOCK, i, r, c) total.at[i][r][c] += ds.at[i][r][c];
  }
}

template <typename C, typename Args>
inline void attention_backward_mask(thread const Args& args, Place place, threadgroup uint* memory) {
  Problem<C> problem;
  problem.begin(args);
  const bool one_batch = args.one_batch, one_head = args.one_head, one_row = args.one_row, one_column = args.one_column;
  uint index = place.group();
  const Span blocks = take_axis(index, ceil_div(problem.keys, C::BLOCK), one_column);
  const Span tiles = take_axis(index, ceil_div(problem.queries, C::ROWS), one_row);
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
    if (row < rows && column < columns)
      store_one(args.dmask + ((matrix * rows + row) * columns + column), total.at[i][r][c]);
  }
}

}  // namespace ops
