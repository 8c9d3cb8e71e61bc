// The forward pass of flash attention. A threadgroup takes a tile of query rows.
//
// It writes each row's output, and its max and sum. Those two are the logsumexp, kept apart because
// their total would lose the sum under a mask of -1e9. With several splits, each takes a share of the
// keys and writes its own results in float, for merge_splits.h. `output` is then a workspace that
// holds all their states and then all their outputs, since each array costs the host time.
#pragma once

#include "../matrix/store.h"
#include "blocks.h"
#include "softmax.h"
#include "unseen.h"

namespace ops {

inline device float* states_in(device float* workspace, Absent) { return workspace; }

template <typename T>
inline device float* states_in(device T*, device float* state) {
  return state;
}

// The threadgroup's share of the blocks that its tile sees.
template <typename C>
inline Span blocks_of_split(Problem<C> problem, int splits) {
  const Span all = problem.visible_blocks();
  const int each = ceil_div(all.end - all.begin, splits), first = all.begin + problem.split * each;
  return {first, minimum(first + each, all.end)};
}

// In decoding, most simdgroups have no rows and only help to load.
template <typename C>
inline bool is_idle(Problem<C> problem, Place place) {
  return INDEPENDENT_SIMDGROUPS && problem.first_row() + place.simdgroup * 8 * LANE_ROWS >= problem.rows();
}

template <typename C, typename Args>
inline TileSoftmax<C> softmax_of_sinks(thread const Args& args, thread const Mask<C>& mask) {
  TileSoftmax<C> softmax;
  UNROLL
  for (int r = 0; r < LANE_ROWS; ++r) {
    const bool counts = C::SINKS && mask.problem.split == 0;
    softmax.begin(r, counts ? to_float(args.sinks[mask.problem.head + mask.row(r) % C::GROUP]) : -INFINITY, mask.place);
  }
  return softmax;
}

// Normalizes the output, and gives the matrix that it belongs in.
template <int N, typename C, typename Args>
inline auto finish_rows(thread Accumulator<N>& output, thread TileSoftmax<C>& softmax, thread const Args& args,
                        thread const Mask<C>& mask, bool stores_state) {
  softmax.finish();
  Problem<C> problem = mask.problem;
  problem.batch += problem.split * problem.batches;  // The outputs of the splits follow each other.
  const auto states = query_output<2>(problem, states_in(args.output, args.state));
  const int state_floats = C::SPLIT ? 2 * int(args.splits) * problem.batches * problem.queries * problem.heads : 0;
  UNROLL
  for (int r = 0; r < LANE_ROWS; ++r) {
    output.scale_row(r, normalizer(softmax.sum[r], true));
    const float state[2] = {softmax.max[r], softmax.sum[r]};
    if (stores_state && lane_column(mask.place) == 0 && mask.row(r) < states.rows)
      store(states.row(mask.row(r)), state);
  }
  return query_output<C::VALUE_SIZE>(problem, args.output + state_floats);
}

template <typename C, typename Args>
inline void attention_forward(thread const Args& args, Place place, threadgroup uint* memory) {
  typedef typename Tiles<C>::ResidentKeySized Queries;
  Problem<C> problem;
  problem.begin(args);
  const int splits = C::SPLIT ? int(args.splits) : 1;
  if (!problem.locate(place.group(), splits)) return;

  Queries q = {memory};
  start_block(q, query_input<C::KEY_SIZE>(problem, args.q, args.q_strides), problem.tile, place);
  const Stages<C> stages = stages_in<C, Queries::WORDS>(memory);
  const Span own = blocks_of_split(problem, splits);
  auto pipeline =
      attention_pipeline(key_loader(stages, args, problem, args.k_scales, place), own, args, problem, place);
  pipeline.begin();
  Mask<C> mask = {problem, place};
  mask.begin(args);
  TileSoftmax<C> softmax = softmax_of_sinks(args, mask);
  Accumulator<C::VALUE_COLUMNS> output;
  output.clear();

  const bool idle = is_idle(problem, place);
  EACH_BLOCK(C, pipeline) {
    clear_unseen(stages, pipeline.stage, pipeline.block, mask, args);
    if (idle) {
      pipeline.prefetch();
      continue;
    }
    Accumulator<C::BLOCK> scores;
    multiply(scores, q, transposed(stages.key_sized.at(pipeline.stage)), place);
    pipeline.prefetch();
    finish_products(scores);
    scale_and_cap<C>(scores, args);
    mask.apply(scores, args, pipeline.block);
    softmax.step(scores, output);
    multiply_add(output, scores, stages.value_sized.at(pipeline.stage), place);
    finish_products(output);
  }
  const auto to = finish_rows(output, softmax, args, mask, true);
  store_result<C>(output, to, problem.first_row(), memory, place);
}

}  // namespace ops
