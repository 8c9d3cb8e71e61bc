// Loaders, as in loaders.h, for a walk down all the rows of matrices whose WIDTH is known.
//
// Most blocks are whole and aligned. For those, each thread finds its first chunk once, and all its
// others lie at fixed distances from that. Any other block goes the general way.
#pragma once

#include "loaders.h"

namespace ops {

template <typename Tiles, typename Pointer, int GROUP, int WIDTH>
struct ColumnLoader {
  typedef typename Tiles::Tile Tile;
  enum { THROUGH_REGISTERS = false, STAGGERED = false, ROW_CHUNKS = Tile::COLUMNS / Tile::CHUNK };
  enum { LANES = ROW_CHUNKS == 2 || ROW_CHUNKS == 4 ? ROW_CHUNKS : 8, STEP = Tile::THREADS / LANES };
  enum { EVEN = WIDTH % Tile::CHUNK == 0 && Tile::ROWS % GROUP == 0 && (STEP % GROUP == 0 || STEP >= Tile::ROWS) };
  Tiles tiles;
  DeviceMatrix<Pointer, GROUP, WIDTH> matrix;
  Pointer first;
  int first_byte;    // of that chunk in a tile
  int whole_blocks;  // those before this one may go the quick way

  inline void find_first_chunk(Place place) thread {
    const uint row = uint(place.index()) / LANES, column = uint(place.index()) % LANES * Tile::CHUNK;
    first = not_hoisted(matrix.row(row) + (column < WIDTH ? column : 0));
    first_byte = not_hoisted(int(Tile::byte_at(row, column)));
    // The bytes from one block to the next must fit an unsigned word.
    const bool is_quick = allows_wide_loads<16>(matrix) && uint64_t(matrix.outer_stride) < (1 << 30) / Tile::ROWS;
    whole_blocks = is_quick ? quotient(matrix.rows, int(Tile::ROWS)) : 0;
  }

  inline void fetch(int, Place) thread {}

  inline void write(int block, int stage, Place place) const thread {
    if (block < whole_blocks) write_whole(block, stage, place);
    else write_any(block, stage, place);
  }

  // This is rare, so its addresses must not take registers from the loop around it.
  inline void write_any(int block, int stage, Place place) const thread {
    const Tile tile = tiles.at(stage);
    tile.start_load(matrix, block * Tile::ROWS, 0, not_hoisted(place));
  }

  // The compiler folds the chunks' distances in the tile into its instructions only if it cannot see into `own`.
  inline void write_whole(int block, int stage, Place place) const thread {
    if (!EVEN) return write_any(block, stage, place);
    const int row = uint(place.index()) / LANES, column = uint(place.index()) % LANES * Tile::CHUNK;
    const Tile tile = tiles.at(0), own = tile.from_byte(not_hoisted(first_byte + stage * Tile::WORDS * 4));
    Pointer line = advanced(first, block, Tile::ROWS / GROUP * uint(matrix.outer_stride));
    UNROLL
    for (int pass = 0; pass < Tile::ROWS;
         pass += STEP, line = advanced(line, STEP / GROUP, uint(matrix.outer_stride))) {
      if (pass + STEP > Tile::ROWS && pass + row >= Tile::ROWS) continue;
      UNROLL
      for (int start = 0; start < Tile::COLUMNS; start += LANES * Tile::CHUNK) {
        const int end = start + LANES * Tile::CHUNK;
        if (end > Tile::COLUMNS && start + column >= Tile::COLUMNS) continue;
        const Tile rest = own.from(pass, start);
        rest.start_chunk(0, 0, line + start, end <= WIDTH || start + column < WIDTH);
      }
    }
  }
};

template <typename Tiles, typename Pointer, int GROUP, int WIDTH>
inline auto column_loader(Tiles tiles, DeviceMatrix<Pointer, GROUP, WIDTH> matrix, Place place) {
  ColumnLoader<Tiles, Pointer, GROUP, WIDTH> loader = {tiles, matrix};
  loader.find_first_chunk(place);
  return loader;
}

// As LoaderPair, but with one branch for the two.
template <typename First, typename Second>
struct ColumnLoaders {
  enum { THROUGH_REGISTERS = false, STAGGERED = false };
  First first;
  Second second;
  int whole_blocks;

  inline void fetch(int, Place) thread {}

  inline void write(int block, int stage, Place place) const thread {
    if (block < whole_blocks) {
      first.write_whole(block, stage, place), second.write_whole(block, stage, place);
    } else {
      first.write_any(block, stage, place), second.write_any(block, stage, place);
    }
  }
};

template <typename First, typename Second>
inline ColumnLoaders<First, Second> both_columns(First first, Second second) {
  return {first, second, minimum(first.whole_blocks, second.whole_blocks)};
}

// Starts to load one block into a resident tile. That is a shared tile on some GPUs only.
template <typename Tile, typename Matrix>
inline void start_block(thread Tile& tile, Matrix matrix, int block, Place place) {
  tile.start_load(matrix, block * Tile::ROWS, 0, place);
}

template <typename T, int ROWS, int COLUMNS, int THREADS, typename Matrix>
inline void start_block(thread SharedTile<T, ROWS, COLUMNS, THREADS>& tile, Matrix matrix, int block, Place place) {
  column_loader(StagedTiles<SharedTile<T, ROWS, COLUMNS, THREADS>, 1>{tile.memory}, matrix, place)
      .write(block, 0, place);
}

}  // namespace ops
