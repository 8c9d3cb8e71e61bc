// out = addend + scale * x @ a @ b in one launch, for the few rows of a decode step.
//
// A threadgroup takes some columns of one row, and first makes all of that row's x @ a. Other
// threadgroups repeat that product, which costs less than a second launch would.
#pragma once
#include "../common/tile.h"

namespace ops {

// The simdgroup's share of x @ a. A row of `a` is read by C::LANES adjacent lanes, each of which takes 4 of
// the rank. C::LANES is a power of two, so the last of them may be idle.
template <typename C, typename Args>
inline void project_down(thread float (&sums)[4], thread const Args& args, int64_t row, Place place) {
  enum { BATCH = 8, ROWS = C::THREADS / C::LANES };
  const int inputs = args.inputs, first_rank = place.index() % C::LANES * 4;
  const auto x = args.x + row * inputs;
  for (int k = first_rank < C::RANK ? place.index() / C::LANES : inputs; k < inputs; k += BATCH * ROWS) {
    Tile<typename C::A, 4, BATCH> a = {};
    a.load(args.a + (k * C::RANK + first_rank), int(ROWS * C::RANK), (inputs - k) * C::RANK);
    UNROLL
    for (int p = 0; p < BATCH; ++p) {
      const float input = k + p * ROWS < inputs ? float(x[k + p * ROWS]) : 0.0f;
      UNROLL
      for (int i = 0; i < 4; ++i) sums[i] += input * float(a.at(p, i));
    }
  }
  UNROLL
  for (int distance = C::LANES; distance < 32; distance *= 2) {
    UNROLL
    for (int i = 0; i < 4; ++i) sums[i] += simd_shuffle_xor(sums[i], distance);
  }
}

// Each thread makes C::COLUMNS columns, which lie C::THREADS apart.
template <typename C, typename Args>
inline void lora_decode(thread const Args& args, Place place, threadgroup uint* memory) {
  const int64_t row = place.split_group();
  if (row >= args.rows) return;
  float sums[4] = {};
  project_down<C>(sums, args, row, place);
  if (place.lane * 4 < C::RANK) {
    UNROLL
    for (int i = 0; i < 4; ++i) memory[place.simdgroup * C::RANK + place.lane * 4 + i] = as_type<uint>(sums[i]);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  const int outputs = args.outputs, first = place.x * C::COLUMNS * C::THREADS + place.index();
  float updates[C::COLUMNS] = {};
  NO_UNROLL
  for (int first_rank = 0; first_rank < C::RANK; first_rank += 4) {
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const int r = first_rank + i;
      float down = 0.0f;
      UNROLL
      for (int s = 0; s < C::THREADS / 32; ++s) down += as_type<float>(memory[s * C::RANK + r]);
      const auto b = args.b + int64_t(r) * outputs;
      UNROLL
      for (int j = 0; j < C::COLUMNS; ++j) updates[j] += down * float(b[minimum(first + j * C::THREADS, outputs - 1)]);
    }
  }
  UNROLL
  for (int j = 0; j < C::COLUMNS; ++j) {
    const int64_t at = row * outputs + first + j * C::THREADS;
    if (first + j * C::THREADS < outputs) store_one(args.out + at, float(args.addend[at]) + args.scale * updates[j]);
  }
}

}  // namespace ops
