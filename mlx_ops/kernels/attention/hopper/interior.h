// Hopper's form of the loop over a tile's blocks, which takes the place of that in blocks.h.
//
// Most blocks are interior ones: none of their scores is hidden, and the next block is adjacent and whole.
// Here the body is compiled twice, and runs of those blocks take an inner loop without the code for masks
// and edges. The compiler then keeps what that loop needs in registers.
//
// That doubles a kernel's code. So other GPUs, on which we cannot measure a gain, have one loop. So does a call with a
// mask array.
#pragma once
#include "../blocks.h"

// Each turn of the outer loop takes one block of any kind, and then the interior ones that follow it.
#undef EACH_BLOCK
// clang-format off
#define EACH_BLOCK(C, pipeline)                                                    \
  while (pipeline.wait())                                                          \
    UNROLL for (int interior = 0; interior <= 1; ++interior)                       \
      for (int left = interior ? same_in_all_lanes(interior_run<C>(pipeline)) : 1; \
           left > 0 && (!interior || wait_for_interior(pipeline)); --left, pipeline.advance())
// clang-format on

namespace ops {

// How many of a loader's first blocks are whole.
template <typename Loader>
inline int whole_blocks(thread const Loader&) {
  return 0;
}

template <typename First, typename Second>
inline int whole_blocks(thread const ColumnLoaders<First, Second>& loader) {
  return loader.whole_blocks;
}

template <typename First, typename Second>
inline int whole_blocks(thread const LoaderPair<First, Second>& loader) {
  return whole_blocks(loader.first);
}

// How many interior blocks there are from the pipeline's own on, or a number below 1. All threads find the same.
template <typename C, typename Pipeline>
inline int interior_run(thread const Pipeline& pipeline) {
  const Span interior = pipeline.blocks.problem.interior_blocks();
  if (pipeline.block.mixed || pipeline.block.index < interior.begin) return 0;
  int end = minimum(pipeline.blocks.span.end, whole_blocks(pipeline.loader));
  if (C::SKIPS) end = minimum(end, pipeline.blocks.run_end);
  return minimum(interior.end, end - 1) - pipeline.block.index;
}

// As pipeline.wait(), for one of those.
template <typename Pipeline>
inline bool wait_for_interior(thread Pipeline& pipeline) {
  const int index = pipeline.block.index;
  pipeline.block = {index, false, true}, pipeline.next = {index + 1, false, false};
  assume(index + 1 < pipeline.blocks.span.end), assume(index + 1 < whole_blocks(pipeline.loader));
  wait_for_tiles();
  return true;
}

}  // namespace ops
