// out = the dequantized matrix. A threadgroup takes one tile, whose rows it writes with wide stores.
#pragma once

#include "../matmul/factors.h"
#include "../matrix/store.h"

namespace ops {

template <typename C, typename Args>
inline void dequantize(thread const Args& args, Place place, threadgroup uint* memory) {
  typedef SharedTile<typename C::T, C::ROWS, C::COLUMNS, C::THREADS> Tile;
  const auto matrix = stored_matrix<C>(args, 0, args.rows, args.scales);
  const int first_row = place.split_group() * Tile::ROWS, first_column = place.x * Tile::COLUMNS;
  if (first_row >= matrix.codes.rows) return;
  auto loader = dequantizing_loader(StagedTiles<Tile, 1>{memory}, matrix, Walk{first_row, first_column, 0, 0});
  loader.fetch(0, place);
  loader.write(0, 0, place);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  store_tile(loader.tiles.at(0), row_major(args.out, matrix.codes.rows, matrix.columns), first_row, first_column,
             place);
}

}  // namespace ops
