// Matrix products in which one size, the rank, is tiny. They are bound by memory, so each makes
// one pass over its large array, in that array's own type, and is as accurate as float32 arithmetic.
//
//   x, out    (rows, columns) of C::T
//   low       (rows, RANK) of float
//   weight    (RANK, columns) of float
//
// The rows may span several axes. In tiles, the rank is padded with zeros to C::PADDED_RANK.
#pragma once

#include "../matrix/loaders.h"
#include "../matrix/pipeline.h"
#include "../matrix/store.h"

namespace ops {

// An array as a matrix whose columns are its last axis.
template <int WIDTH = ANY_WIDTH, typename Pointer>
inline DeviceMatrix<Pointer, 1, WIDTH> flattened(Pointer array, Shape shape) {
  return row_major<WIDTH>(array, shape.leading<int>(1), shape.from_end(0));
}

// low = scale * x @ weight.T
//
// There are too few rows to fill the GPU with tall tiles. So all the simdgroups of a threadgroup take
// the same rows, each walks over its own share of the columns, and they add their sums at the end.
template <typename C, typename Args>
inline void project_down(thread const Args& args, Place place, threadgroup uint* memory) {
  enum { ROWS = 8 * LANE_ROWS, SUMS = ROWS * C::PADDED_RANK, STEP = C::SIMDGROUPS * C::BLOCK };
  typedef StagedTiles<SharedTile<typename C::T, ROWS, C::BLOCK, 32>, C::STAGES> XTiles;
  typedef StagedTiles<SharedTile<float, C::PADDED_RANK, C::BLOCK, 32>, C::STAGES> WeightTiles;
  enum { OWN_WORDS = XTiles::WORDS + WeightTiles::WORDS };
  static_assert(C::SIMDGROUPS * OWN_WORDS == C::MEMORY_WORDS, "memory_words() in Python disagrees");
  const auto x = flattened(args.x, args.x_shape);
  const int first_row = place.group() * ROWS, first_column = place.simdgroup * C::BLOCK;
  if (first_row >= x.rows) return;

  Place alone = place;
  alone.simdgroup = 0;
  const XTiles x_tiles = {memory + place.simdgroup * OWN_WORDS};
  const WeightTiles weight_tiles = {x_tiles.end()};
  const auto weight = row_major(args.weight, C::RANK, x.columns());
  auto pipeline = make_pipeline<C::STAGES>(both(copy_loader(x_tiles, x, along_the_columns(STEP, first_row, first_column)),
                                                copy_loader(weight_tiles, weight, along_the_columns(STEP, 0, first_column))),
                                           EveryBlock{{0, pieces(x.columns(), STEP)}}, alone);
  Accumulator<C::PADDED_RANK> low;
  low.clear();
  for (pipeline.begin(); pipeline.wait(); pipeline.advance()) {
    pipeline.prefetch();
    multiply_add(low, x_tiles.at(pipeline.stage), transposed(weight_tiles.at(pipeline.stage)), alone);
    finish_products(low);
  }

  // The pipeline ended with a barrier, so its tiles may be overwritten.
  threadgroup float* partials = reinterpret_cast<threadgroup float*>(memory);
  EACH_ELEMENT(C::PADDED_RANK, i, r, c) {
    partials[(lane_row(place) + 8 * r) * C::PADDED_RANK + lane_column(place) + 8 * i + c] = low.at[i][r][c];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (uint index = place.index(); index < SUMS; index += 32 * C::SIMDGROUPS) {
    const int row = first_row + index / C::PADDED_RANK, column = index % C::PADDED_RANK;
    float total = 0.0f;
    UNROLL for (int s = 0; s < C::SIMDGROUPS; ++s) total += partials[s * SUMS + index];
    if (row < x.rows && column < C::RANK) args.low[int64_t(row) * C::RANK + column] = args.scale * total;
  }
}

// These start to load a tile of x if there is an x, and say whether there is.
template <typename Tile, typename Pointer>
inline bool load_addend(Tile tile, Pointer x, int rows, int columns, int first_row, int first_column, Place place) {
  tile.start_load(row_major(x, rows, columns), first_row, first_column, place);
  return true;
}

template <typename Tile>
inline bool load_addend(Tile, Absent, int, int, int, int, Place) { return false; }

// out = x + scale * low @ weight, where x may be absent. A threadgroup takes one tile of out.
template <typename C, typename Args>
inline void project_up(thread const Args& args, Place place, threadgroup uint* memory) {
  enum { ROWS = C::SIMDGROUPS * 8 * LANE_ROWS, THREADS = 32 * C::SIMDGROUPS };
  typedef SharedTile<typename C::T, ROWS, C::BLOCK, THREADS> OutTile;
  typedef SharedTile<float, ROWS, C::PADDED_RANK, THREADS> LowTile;
  typedef SharedTile<float, C::PADDED_RANK, C::BLOCK, THREADS> WeightTile;
  static_assert(OutTile::WORDS + LowTile::WORDS + WeightTile::WORDS == C::MEMORY_WORDS, "memory_words() in Python disagrees");
  const auto low = flattened<C::RANK>(args.low, args.low_shape);
  const auto weight = flattened(args.weight, args.weight_shape);
  const int first_row = place.split_group() * ROWS, first_column = place.x * C::BLOCK;
  if (first_row >= low.rows) return;

  const OutTile out_tile = {memory};
  const LowTile low_tile = {memory + OutTile::WORDS};
  const WeightTile weight_tile = {memory + OutTile::WORDS + LowTile::WORDS};
  const bool adds = load_addend(out_tile, args.x, low.rows, weight.columns(), first_row, first_column, place);
  low_tile.start_load(low, first_row, 0, place);
  weight_tile.start_load(weight, 0, first_column, place);
  wait_for_tiles();

  Accumulator<C::BLOCK> update;
  multiply(update, low_tile, weight_tile, place);
  finish_products(update);
  update.scale(args.scale);
  if (adds) write_to_tile<true>(update, out_tile, place);
  else write_to_tile<false>(update, out_tile, place);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  store_tile(out_tile, row_major(args.out, low.rows, weight.columns()), first_row, first_column, place);
}

// partials[split] = scale * low.T @ x, over the C::SPLIT_BLOCKS blocks of rows in each split. Their
// sum is a weight's gradient. It is computed as x.T @ low, so that the simdgroups share x's columns.
template <typename C, typename Args>
inline void weight_gradient(thread const Args& args, Place place, threadgroup uint* memory) {
  enum { COLUMNS = C::SIMDGROUPS * 8 * LANE_ROWS, THREADS = 32 * C::SIMDGROUPS };
  typedef StagedTiles<SharedTile<typename C::T, C::BLOCK, COLUMNS, THREADS>, C::STAGES> XTiles;
  typedef StagedTiles<SharedTile<float, C::BLOCK, C::PADDED_RANK, THREADS>, C::STAGES> LowTiles;
  static_assert(XTiles::WORDS + LowTiles::WORDS == C::MEMORY_WORDS, "memory_words() in Python disagrees");
  const auto x = flattened(args.x, args.x_shape);
  const int split = place.split_group(), first_column = place.x * COLUMNS;
  const Span blocks = {split * C::SPLIT_BLOCKS, least((split + 1) * C::SPLIT_BLOCKS, pieces(x.rows, C::BLOCK))};
  if (blocks.begin >= blocks.end) return;

  const XTiles x_tiles = {memory};
  const LowTiles low_tiles = {x_tiles.end()};
  auto pipeline = make_pipeline<C::STAGES>(both(copy_loader(x_tiles, x, down_the_rows(C::BLOCK, first_column)),
                                                copy_loader(low_tiles, row_major<C::RANK>(args.low, x.rows), down_the_rows(C::BLOCK))),
                                           EveryBlock{blocks}, place);
  Accumulator<C::PADDED_RANK> gradient;
  gradient.clear();
  for (pipeline.begin(); pipeline.wait(); pipeline.advance()) {
    pipeline.prefetch();
    multiply_add(gradient, transposed(x_tiles.at(pipeline.stage)), low_tiles.at(pipeline.stage), place);
    finish_products(gradient);
  }

  gradient.scale(args.scale);
  device float* own = args.partials + int64_t(split) * C::RANK * x.columns();
  const DeviceMatrix<device float*, 1, C::RANK> transposed_partial = {own, x.columns(), 1, 0, x.columns()};
  store_fragments(gradient, transposed_partial, first_column, place);
}

}  // namespace ops
