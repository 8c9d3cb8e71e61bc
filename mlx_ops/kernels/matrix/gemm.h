// The loop of a plain product: add_product(c, left, right, ...) is c += left x right.
#pragma once

#include "dequantize.h"
#include "split.h"

namespace ops {

template <typename Tiles, typename Matrix>
inline auto plain_loader(Tiles tiles, Matrix matrix, Walk walk, View<true>, Place) {
  return copy_loader(tiles, matrix, walk);
}

template <typename Tiles, typename Matrix>
inline auto plain_loader(Tiles tiles, Matrix matrix, Walk walk, View<false>, Place place) {
  return row_loader(tiles, matrix, walk, place);
}

// Each kind of matrix has its loader. The view says whether the walk is down the rows.
template <typename Tiles, typename Matrix, typename Any>
inline auto loader_for(Tiles tiles, Matrix matrix, Walk walk, Any view, Place place) {
  return plain_loader(tiles, matrix, walk, view, place);
}

template <typename Tiles, int BITS, int GROUP_SIZE, int MODE, typename Codes, typename Scales, typename Biases,
          typename Any>
inline auto loader_for(Tiles tiles, QuantizedMatrix<BITS, GROUP_SIZE, MODE, Codes, Scales, Biases> matrix, Walk walk,
                       Any, Place) {
  return dequantizing_loader(tiles, matrix, walk);
}

template <typename Tiles, int COPIES, int LOW, bool IN_A_ROW, typename Floats, typename Any>
inline auto loader_for(Tiles tiles, SplitMatrix<COPIES, LOW, IN_A_ROW, Floats> matrix, Walk walk, Any, Place) {
  return SplittingLoader<Tiles, SplitMatrix<COPIES, LOW, IN_A_ROW, Floats>>{tiles, matrix, walk};
}

// One side of a product. The sum runs along its matrix's columns or, if it is TRANSPOSED, down its rows.
template <typename FactorTile, bool IS_TRANSPOSED, typename Matrix>
struct Factor {
  typedef FactorTile Tile;
  enum { TRANSPOSED = IS_TRANSPOSED };
  Matrix matrix;
  Walk walk;

  template <int PITCH>
  inline auto loader(threadgroup uint* memory, Place place) const thread {
    return loader_for(StagedTiles<Tile, 1, PITCH>{memory}, matrix, walk, View<IS_TRANSPOSED>(), place);
  }
};

// The factor's first block is at `first` across the sum and at `start` along it. Each covers `depth` terms.
template <typename Tile, bool TRANSPOSED, typename Matrix>
inline Factor<Tile, TRANSPOSED, Matrix> factor(Matrix matrix, int first, int start, int depth) {
  // NVRTC 13.0 crashes on a conditional expression here.
  if (TRANSPOSED) return {matrix, {start, first, depth, 0}};
  return {matrix, {first, start, 0, depth}};
}

// Two right factors, which make the two halves of the result's columns. Neither is transposed, and their
// rows take 128 bytes at most, so the second's tile continues the first's.
template <typename First, typename Second>
struct StackedFactors {
  typedef typename First::Tile Half;
  typedef SharedTile<typename Half::Element, 2 * Half::ROWS, Half::COLUMNS, Half::THREADS> Tile;
  enum { TRANSPOSED = false };
  First first;
  Second second;

  template <int PITCH>
  inline auto loader(threadgroup uint* memory, Place place) const thread {
    return both(first.template loader<PITCH>(memory, place),
                second.template loader<PITCH>(memory + Half::WORDS, place));
  }
};

template <typename First, typename Second>
inline StackedFactors<First, Second> stacked(First first, Second second) {
  return {first, second};
}

// Whether this simdgroup takes part in products of which only the first `rows` are wanted.
inline bool has_wanted_rows(int rows, Place place) {
  const int first = INDEPENDENT_SIMDGROUPS ? place.simdgroup : place.simdgroup & ~3;
  return same_in_all_lanes(first) * 8 * LANE_ROWS < rows;
}

// Adds the product of `blocks` blocks, through a ring of STAGES pairs of tiles. With LAG, the product
// of one block may still run while the next one starts, which takes a stage from the loads.
// ONLY_REGISTERS says that both factors are split matrices. Afterwards the memory is free for another use.
template <int STAGES, bool LAG, bool ONLY_REGISTERS, typename Result, typename Left, typename Right>
inline void add_product(thread Result& c, Left left, Right right, int blocks, bool wanted, Place place,
                        threadgroup uint* memory) {
  enum { PITCH = Left::Tile::WORDS + Right::Tile::WORDS, AHEAD = STAGES - 1 - int(LAG) };
  const StagedTiles<typename Left::Tile, STAGES, PITCH> lefts = {memory};
  const StagedTiles<typename Right::Tile, STAGES, PITCH> rights = {memory + Left::Tile::WORDS};
  auto loader =
      both(left.template loader<PITCH>(lefts.memory, place), right.template loader<PITCH>(rights.memory, place));

  // The first AHEAD rounds only load, so that each loader's code appears once.
  int stage = STAGES - AHEAD;
  finish_products(c);  // Without this, CUDA may move earlier writes to c into the loop, and then serializes it.
  if (blocks > 0) loader.fetch(0, place);
  NO_UNROLL
  for (int block = -AHEAD; block < blocks; ++block, ++stage) {
    if (stage == STAGES) stage = 0;
    if (AHEAD == 0) {
      loader.write(block, 0, place);
      // Copies that the kernel started earlier need not have arrived, if these loaders start none.
      if (ONLY_REGISTERS) publish_tiles();
      else wait_for_tiles();
    } else if (block >= 0) {
      wait_for_batches<(AHEAD > 0 ? AHEAD - 1 : 0)>();
    }
    if (wanted && block >= 0) {
      multiply_add(c, View<Left::TRANSPOSED>::of(lefts.at(stage)), View<!Right::TRANSPOSED>::of(rights.at(stage)),
                   place);
    }
    if (AHEAD > 0) {
      // Loads return in order, so those into registers go before the left factor's copies.
      const int into = stage + AHEAD - (stage + AHEAD < STAGES ? 0 : STAGES);
      if (block + AHEAD < blocks) loader.second.write(block + AHEAD, into, place);
      if (block + AHEAD + 1 < blocks) loader.fetch(block + AHEAD + 1, place);
      if (block + AHEAD < blocks) loader.first.write(block + AHEAD, into, place);
      commit_copies();
    } else if (block + 1 < blocks) {
      loader.fetch(block + 1, place);
    }
    if (LAG) finish_earlier_products();
    else finish_products(c);
    if (AHEAD == 0) threadgroup_barrier(mem_flags::mem_threadgroup);
  }
  if (LAG) finish_products(c);
  if (AHEAD > 0) threadgroup_barrier(mem_flags::mem_threadgroup);
}

}  // namespace ops
