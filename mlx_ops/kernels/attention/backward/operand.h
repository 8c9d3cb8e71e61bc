// The gradient of one operand of `score_mod`. A threadgroup takes a tile of query rows, and makes the gradients of
// its scores as the kernels for wide heads do, so it serves every head size.
//
// Any score may add to any element of the operand. Sums of floats would depend on the order in which threadgroups
// run, so the terms are added as 64-bit integers. For that the kernel runs twice: first to total the magnitudes of
// the terms, which bounds every sum, and then to add each term in units of that total / 2^61.
#pragma once

#include "../sliced/backward.h"

namespace ops {

// A lane's sum of successive terms for one element. Neighbouring scores often share theirs.
template <bool MEASURES, typename Args>
struct RunningSum {
  uint offset;
  float sum;

  inline void add(thread const Args& args, uint to, float term) thread {
    if (to != offset) flush(args), offset = to;
    sum += term;
  }

  // If the total is not finite, the caller makes the whole gradient NaN.
  inline void flush(thread const Args& args) thread {
    const float share = sum / args.total[0];
    if (sum != 0.0f && fabs(share) < 2.0f) atomic_add(args.sums + offset, int64_t(share * 2305843009213693952.0f));
    sum = 0.0f;
  }

  inline float magnitude() const thread { return 0.0f; }
};

template <typename Args>
struct RunningSum<true, Args> {
  float sum;

  inline void add(thread const Args&, uint, float term) thread { sum += fabs(term); }
  inline void flush(thread const Args&) thread {}
  inline float magnitude() const thread { return sum; }
};

template <typename C, typename Args>
inline void attention_sliced_operand(thread const Args& args, Place place, threadgroup uint* memory) {
  typedef ScoreItems<C, Args> Items;
  typedef Ring<C::STAGES, SlicePair<C>::WORDS, Items> Slices;
  static_assert(int(Slices::WORDS) == int(C::MEMORY_WORDS), "Slicing in Python disagrees");
  Problem<C> problem;
  problem.begin(args);
  if (!problem.locate(place.group(), 1)) return;

  auto blocks = visited_blocks(problem.visible_blocks(), args, problem, place);
  Slices ring = {{{blocks}}, memory};
  ring.items.next.begin(), ring.begin();
  Mask<C> mask = {problem, place};
  mask.begin(args);
  RowStatistics statistics;
  statistics.begin(args, mask);
  RunningSum<bool(C::MEASURES), Args> sums[LANE_ROWS][C::LOOKUPS] = {};

  for (ScoreBlock block = blocks.from(blocks.span.begin); block.index < blocks.span.end;
       block = blocks.from(block.index + 1)) {
    Accumulator<C::BLOCK> p, ds;
    SlicePair<C>::multiply_all(p, ring, Items::KEY_SLICES, true, place);
    SlicePair<C>::multiply_all(ds, ring, Items::VALUE_SLICES, true, place);
    Accumulator<C::BLOCK> scores = p;
    scale_and_cap<C>(scores, args);
    score_gradients<true>(p, ds, args, mask, block, statistics);
    EACH_ELEMENT(C::BLOCK, i, r, c) {
      if (p.at[i][r][c] == 0.0f) continue;  // The function may give NaN where a score is hidden.
      C::ScoreMod::add_terms(args, mask.position(args, block, i, r, c), scores.at[i][r][c], ds.at[i][r][c], sums[r]);
    }
  }

  float magnitude = 0.0f;
  UNROLL
  for (int n = 0; n < LANE_ROWS * C::LOOKUPS; ++n) {
    sums[n / C::LOOKUPS][n % C::LOOKUPS].flush(args);
    magnitude += sums[n / C::LOOKUPS][n % C::LOOKUPS].magnitude();
  }
  magnitude = simd_sum(magnitude);
  if (place.lane == 0) store_one(args.magnitudes + (place.group() * (C::THREADS / 32) + place.simdgroup), magnitude);
}

}  // namespace ops
