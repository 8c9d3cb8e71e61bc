// Loaders put the blocks of a matrix into shared tiles, for the pipeline of pipeline.h. Each has
//
//   fetch(block, place)         reads a block into registers, well before write() needs the values
//   write(block, stage, place)  puts the block into the tile of that stage
//   THROUGH_REGISTERS           whether fetch() does anything. If not, write() only starts copies.
//   STAGGERED                   whether it has the registers to fetch two blocks ahead
#pragma once

#include "device_matrix.h"

namespace ops {

// The tiles of one operand, one for each stage of a pipeline. They lie PITCH words apart.
template <typename StageTile, int STAGES, int PITCH = StageTile::WORDS>
struct StagedTiles {
  typedef StageTile Tile;
  enum { WORDS = STAGES * PITCH };
  threadgroup uint* memory;

  inline Tile at(int stage) const thread { return {memory + stage * PITCH}; }

  // The threadgroup memory that follows them.
  inline threadgroup uint* end() const thread { return memory + WORDS; }
};

// Where the blocks of a matrix lie: the first one's corner, and the step from each to the next.
struct Walk {
  int first_row, first_column, row_step, column_step;

  inline int row(int block) const thread { return first_row + block * row_step; }
  inline int column(int block) const thread { return first_column + block * column_step; }
};

inline Walk down_the_rows(int step, int column = 0) { return {0, column, step, 0}; }
inline Walk along_the_columns(int step, int row = 0, int column = 0) { return {row, column, 0, step}; }

// Copies a plain or a gathered matrix. What lies outside the matrix is zero.
template <typename Tiles, typename Matrix>
struct CopyLoader {
  enum { THROUGH_REGISTERS = false, STAGGERED = false };
  Tiles tiles;
  Matrix matrix;
  Walk walk;

  inline void fetch(int, Place) thread {}

  inline void write(int block, int stage, Place place) const thread {
    const auto tile = tiles.at(stage);
    tile.start_load(matrix, walk.row(block), walk.column(block), place);
  }
};

template <typename Tiles, typename Matrix>
inline CopyLoader<Tiles, Matrix> copy_loader(Tiles tiles, Matrix matrix, Walk walk) { return {tiles, matrix, walk}; }

// Two loaders that work in step, as one.
template <typename First, typename Second>
struct LoaderPair {
  enum { THROUGH_REGISTERS = First::THROUGH_REGISTERS || Second::THROUGH_REGISTERS, STAGGERED = false };
  First first;
  Second second;

  inline void fetch(int block, Place place) thread { first.fetch(block, place), second.fetch(block, place); }

  inline void write(int block, int stage, Place place) const thread {
    first.write(block, stage, place), second.write(block, stage, place);
  }
};

template <typename First, typename Second>
inline LoaderPair<First, Second> both(First first, Second second) { return {first, second}; }

}  // namespace ops
