// Writes results to device memory: straight from an accumulator, or from a shared tile.
#pragma once

#include "device_matrix.h"
#include "matrix.h"

namespace ops {

// Rounds an accumulator into a matrix whose rows start at `first_row`. A lane writes two elements
// at a time, so this suits results that are small beside the work that made them.
template <int N, typename T, int GROUP, int WIDTH>
inline void store_fragments(thread const Accumulator<N>& from, DeviceMatrix<device T*, GROUP, WIDTH> to, int first_row,
                            Place place) {
  const int row = first_row + lane_row(place), columns = to.columns();
  UNROLL
  for (int r = 0; r < LANE_ROWS; ++r) {
    if (row + 8 * r >= to.rows) continue;
    device T* line = to.row(row + 8 * r);
    UNROLL
    for (int i = 0; i < N / 8; ++i) {
      const int at = 8 * i + lane_column(place);
      if (columns % 2 == 0 && to.column_stride == 1) {
        if (8 * i + 8 <= columns || at < columns) store(line + at, from.at[i][r]);
      } else {
        UNROLL
        for (int c = 0; c < 2; ++c) {
          if (at + c < columns) line[(at + c) * to.column_stride] = T(from.at[i][r][c]);
        }
      }
    }
  }
}

template <int N, int GROUP, int WIDTH>
inline void store_fragments(thread const Accumulator<N>&, DeviceMatrix<Absent, GROUP, WIDTH>, int, Place) {}

// Copies a shared tile into a row-major output with wide stores. A barrier must come between the
// writes to the tile and this.
template <typename Tile, typename Matrix>
inline void store_tile(Tile from, Matrix to, int first_row, int first_column, Place place) {
  enum { CHUNK = Tile::CHUNK, ROW_CHUNKS = Tile::COLUMNS / CHUNK, CHUNKS = Tile::ROWS * ROW_CHUNKS };
  UNROLL
  for (int pass = 0; pass < CHUNKS; pass += Tile::THREADS) {
    const uint index = pass + place.index();
    const int row = index / ROW_CHUNKS, column = index % ROW_CHUNKS * CHUNK;
    const int count = to.columns() - (first_column + column);
    if (row >= Tile::ROWS || first_row + row >= to.rows || count <= 0) continue;
    const auto line = to.row(first_row + row) + (first_column + column);
    if (to.columns() % CHUNK == 0) {
      copy_pack<CHUNK>(line, from.pointer(row, column));
    } else {
      NO_UNROLL
      for (int i = 0; i < minimum(count, int(CHUNK)); ++i) line[i] = *from.pointer(row, column + i);
    }
  }
}

}  // namespace ops
