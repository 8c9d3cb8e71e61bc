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
inline CopyLoader<Tiles, Matrix> copy_loader(Tiles tiles, Matrix matrix, Walk walk) {
  return {tiles, matrix, walk};
}

// The same, for a walk along the columns. Each thread finds its rows once, rather than for each block.
template <typename Tiles, typename Matrix, typename Pointer>
struct RowLoader {
  typedef typename Tiles::Tile Tile;
  enum { THROUGH_REGISTERS = false, STAGGERED = false, ROW_CHUNKS = Tile::COLUMNS / Tile::CHUNK };
  enum { STEP = Tile::THREADS / ROW_CHUNKS, PASSES = (Tile::ROWS + STEP - 1) / STEP };
  Tiles tiles;
  Matrix matrix;
  Walk walk;
  Pointer lines[PASSES];

  inline void find_rows(Place place) thread {
    UNROLL
    for (int pass = 0; pass < PASSES; ++pass) {
      lines[pass] = matrix.row(walk.first_row + pass * STEP + uint(place.index()) / ROW_CHUNKS);
    }
  }

  inline void fetch(int, Place) thread {}

  inline void write(int block, int stage, Place place) const thread {
    const Tile tile = tiles.at(stage);
    if (matrix.columns() % Tile::CHUNK != 0 || !allows_wide_loads<16>(matrix.storage())) {
      return tile.load_elements(matrix, walk.first_row, walk.column(block), place);
    }
    const int column = uint(place.index()) % ROW_CHUNKS * Tile::CHUNK;
    const bool is_column = walk.column(block) + column < matrix.columns();
    const uint offset = is_column ? walk.column(block) + column : 0;
    UNROLL
    for (int pass = 0; pass < PASSES; ++pass) {
      const int row = pass * STEP + uint(place.index()) / ROW_CHUNKS;
      if ((pass + 1) * STEP > Tile::ROWS && row >= Tile::ROWS) continue;
      tile.start_chunk(row, column, lines[pass] + offset, is_column && walk.first_row + row < matrix.rows);
    }
  }
};

template <typename Tiles, typename Matrix>
inline auto row_loader(Tiles tiles, Matrix matrix, Walk walk, Place place) {
  RowLoader<Tiles, Matrix, decltype(matrix.row(0) + 0)> loader = {tiles, matrix, walk};
  loader.find_rows(place);
  return loader;
}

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
inline LoaderPair<First, Second> both(First first, Second second) {
  return {first, second};
}

}  // namespace ops
