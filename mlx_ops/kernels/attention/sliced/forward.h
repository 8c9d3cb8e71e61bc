// The forward pass for wide heads. It differs from forward.h only in how it makes its two products.
// If a value has more than C::OUT_COLUMNS features, several threadgroups each make the scores for a part of them.
#pragma once

#include "../forward.h"
#include "slices.h"

namespace ops {

// For each block: the slices of the queries and keys, and then C::TERMS of the values at a time.
template <typename C, typename Args>
struct ForwardItems {
  typedef SharedTile<typename C::T, C::TERMS, C::OUT_COLUMNS, C::THREADS> Values;
  enum { SLICES = (C::KEY_SIZE + C::DEPTH - 1) / C::DEPTH, STEPS = SLICES + C::BLOCK / C::TERMS };
  enum { WORDS = int(SlicePair<C>::WORDS) > int(Values::WORDS) ? int(SlicePair<C>::WORDS) : int(Values::WORDS) };
  Steps<STEPS, VisitedBlocks<C, Args>> next;
  int first_feature;

  inline void load_next(threadgroup uint* memory) thread {
    if (!next.exists()) return;
    thread const Args& a = next.blocks.args;
    const Problem<C> p = next.blocks.problem;
    if (next.step < SLICES) {
      const auto keys =
          cached<C::KEY_SIZE>(p, a.k, a.k_strides, a.k_scales, a.k_scales_strides, a.k_biases, a.k_biases_strides);
      SlicePair<C>::load(memory, query_input<C::KEY_SIZE>(p, a.q, a.q_strides), keys, p, next.block, next.step,
                         next.blocks.place);
    } else {
      const auto values =
          cached<C::VALUE_SIZE>(p, a.v, a.v_strides, a.v_scales, a.v_scales_strides, a.v_biases, a.v_biases_strides);
      load_tile(Values{memory}, values, next.block * C::BLOCK + (next.step - SLICES) * C::TERMS, first_feature,
                next.blocks.place);
    }
    next.advance();
  }
};

template <typename C, typename Args>
inline void attention_sliced_forward(thread const Args& args, Place place, threadgroup uint* memory) {
  typedef ForwardItems<C, Args> Items;
  typedef Ring<C::STAGES, Items::WORDS, Items> Slices;
  static_assert(int(Slices::WORDS) == int(C::MEMORY_WORDS), "Slicing in Python disagrees");
  uint index = place.group();
  const int first = first_feature<C, C::VALUE_SIZE>(index);
  Problem<C> problem;
  problem.begin(args);
  if (!problem.locate(index, int(args.splits))) return;

  auto blocks = visited_blocks(blocks_of_split(problem, int(args.splits)), args, problem, place);
  Slices ring = {{{blocks}, first}, memory};
  ring.items.next.begin(), ring.begin();
  Mask<C> mask = {problem, place};
  mask.begin(args);
  TileSoftmax<C> softmax = softmax_of_sinks(args, mask);
  Accumulator<C::OUT_COLUMNS> output;
  output.clear();

  const bool wanted = !is_idle(problem, place);
  for (ScoreBlock block = blocks.from(blocks.span.begin); block.index < blocks.span.end;
       block = blocks.from(block.index + 1)) {
    Accumulator<C::BLOCK> scores;
    SlicePair<C>::multiply_all(scores, ring, Items::SLICES, wanted, place);
    finish_products(output);
    scale_and_cap<C>(scores, args);
    mask.apply(scores, args, block);
    softmax.step(scores, output);
    UNROLL
    for (int start = 0; start < C::BLOCK; start += C::TERMS) {
      const typename Items::Values values = {ring.wait()};
      clear_unseen(block, start, mask, args, values);
      Accumulator<C::TERMS> weights;
      EACH_ELEMENT(C::TERMS, i, r, c) weights.at[i][r][c] = scores.at[start / 8 + i][r][c];
      if (wanted) multiply_add(output, weights, values, place);
      ring.advance(output);
    }
    finish_products(output);
  }
  const auto to = finish_rows(output, softmax, args, mask, first == 0);
  store_fragments(output, columns_from(to, first), problem.first_row(), place);
}

}  // namespace ops
