// The forward pass of flash attention. A threadgroup takes a tile of query rows.
//
// It writes each row's output, and its max and sum. Those two are the logsumexp, kept apart because
// their total would lose the sum under a mask of -1e9. With several splits, each takes a share of the
// keys and writes its own results in float, for merge_splits.h. `output` is then a workspace that
// holds all their states and then all their outputs, since each array costs the host time.
#pragma once

#include "../matrix/store.h"
#include "softmax.h"
#include "unseen.h"

namespace ops {

inline device float* states_in(device float* workspace, Absent) { return workspace; }

template <typename T>
inline device float* states_in(device T*, device float* state) { return state; }

template <typename C, typename Args>
inline void attention_forward(thread const Args& args, Place place, threadgroup uint* memory) {
  typedef typename Tiles<C>::ResidentKeySized Queries;
  const int splits = int(args.splits);
  Problem<C> problem;
  problem.begin(args);
  if (!problem.locate(place.group(), splits)) return;

  Queries q = {memory};
  q.start_load(query_input<C::KEY_SIZE>(problem, args.q, args.q_strides), problem.first_row(), 0, place);
  const Stages<C> stages = stages_in<C, Queries::WORDS>(memory);
  const Span all = problem.visible_blocks();
  const int each = pieces(all.end - all.begin, splits), first = all.begin + problem.split * each;
  const Span own = {first, least(first + each, all.end)};
  auto pipeline = attention_pipeline(key_loader(stages, args, problem, args.k_scales), own, args, problem, place);
  pipeline.begin();
  Mask<C> mask = {problem, place};
  mask.begin(args);
  TileSoftmax<C> softmax;
  UNROLL for (int r = 0; r < LANE_ROWS; ++r) {
    const bool counts = C::SINKS && problem.split == 0;
    softmax.begin(r, counts ? to_float(args.sinks[problem.head + mask.row(r) % C::GROUP]) : -INFINITY, place);
  }
  Accumulator<C::VALUE_COLUMNS> output;
  output.clear();

  // In decoding, most simdgroups have no rows and only help to load.
  const bool idle = INDEPENDENT_SIMDGROUPS && problem.first_row() + place.simdgroup * 8 * LANE_ROWS >= problem.rows();
  for (; pipeline.wait(); pipeline.advance()) {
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

  softmax.finish();
  problem.batch += problem.split * problem.batches;  // The outputs of the splits follow each other.
  const auto states = query_output<2>(problem, states_in(args.output, args.state));
  const int state_floats = C::SPLIT ? 2 * splits * problem.batches * problem.queries * problem.heads : 0;
  UNROLL for (int r = 0; r < LANE_ROWS; ++r) {
    output.scale_row(r, normalizer(softmax.sum[r], true));
    const float state[2] = {softmax.max[r], softmax.sum[r]};
    if (lane_column(place) == 0 && mask.row(r) < states.rows) store(states.row(mask.row(r)), state);
  }
  store_fragments(output, query_output<C::VALUE_SIZE>(problem, args.output + state_floats), problem.first_row(), place);
}

}  // namespace ops
