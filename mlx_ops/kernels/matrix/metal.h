// The operations that matrix.h lists, on simdgroup_matrix. Operands are widened to float.
//
// Metal's specification leaves open which lane holds which element. This is the layout on which
// MLX's own kernels rely.
#pragma once

#include <metal_simdgroup_matrix>

#include "device_matrix.h"
#include "matrix.h"

namespace ops {

// The four lanes that share a row differ in bit 0 of their number, and in the bit ROW_PARTNER.
enum { LANE_ROWS = 1, ROW_PARTNER = 8 };

enum { INDEPENDENT_SIMDGROUPS = true };

template <int N>
using Accumulator = Fragments<N, LANE_ROWS>;

inline int row_in_fragment(Place place) { return (place.lane >> 2 & 4) + (place.lane >> 1 & 3); }
inline int lane_row(Place place) { return place.simdgroup * 8 + row_in_fragment(place); }
inline int lane_column(Place place) { return (place.lane >> 1 & 4) + (place.lane & 1) * 2; }

// Whether load_wide() can read packs of BYTES, at multiples of BYTES into each row.
template <int BYTES, typename Matrix>
inline bool allows_wide_loads(Matrix matrix) {
  return matrix.column_stride == 1;
}

template <typename T, int N, typename Pointer>
inline void load_wide(thread Pack<T, N>& pack, Pointer from) {
  load(pack, from);
}

// These five steer the CUDA compiler, and are plain here.
inline uint and_or(uint bits, uint kept, uint set) { return (bits & kept) | set; }
inline int same_in_all_lanes(int x) { return x; }
inline void assume(bool) {}

template <typename T>
inline T not_hoisted(T x) {
  return x;
}

template <typename Pointer>
inline Pointer advanced(Pointer from, uint count, uint stride) {
  return from + uint64_t(count) * stride;
}

// Copies one float, or else a zero.
template <typename Pointer>
inline void start_float_copy(threadgroup uint* to, Pointer from, bool exists) {
  *to = exists ? as_type<uint>(*from) : 0;
}

// It lives in registers, which leaves Metal's 32 KB to the shared tiles.
template <typename T, int TILE_ROWS, int TILE_COLUMNS, int TILE_THREADS>
struct ResidentTile {
  enum { ROWS = TILE_ROWS, COLUMNS = TILE_COLUMNS, WORDS = 0 };
  threadgroup uint* memory;
  T at[COLUMNS / 8][2];

  // Takes the part of a matrix that starts at this row and column. What lies outside it is zero.
  template <typename Matrix>
  inline void start_load(Matrix from, int first_row, int first_column, Place place) thread {
    const int row = first_row + lane_row(place);
    const auto line = from.row(row);
    EACH_ELEMENT(COLUMNS, i, r, c) {
      const int column = first_column + lane_column(place) + 8 * i + c;
      at[i][c] = row < from.rows && column < from.columns() ? line[column * from.storage().column_stride] : T(0.0f);
    }
  }
};

// TILE_THREADS threads load it together. Rows are padded by 16 bytes, so that the lanes of a
// simdgroup read different banks.
template <typename T, int TILE_ROWS, int TILE_COLUMNS, int TILE_THREADS>
struct SharedTile {
  typedef T Element;
  enum { ROWS = TILE_ROWS, COLUMNS = TILE_COLUMNS, THREADS = TILE_THREADS };
  enum { CHUNK = 8, PITCH = COLUMNS + 16 / sizeof(T), WORDS = ROWS * PITCH * sizeof(T) / 4 };
  threadgroup uint* memory;

  inline threadgroup T* pointer(int row, int column) const thread {
    return reinterpret_cast<threadgroup T*>(memory) + (row * PITCH + column);
  }

  static inline uint byte_at(int row, int column) { return (row * PITCH + column) * sizeof(T); }
  inline SharedTile from_byte(uint byte) const thread { return {memory + byte / 4}; }

  // The rest of the tile, from a row and a column that are multiples of 8.
  inline SharedTile from(int row, int column) const thread { return from_byte(byte_at(row, column)); }

  // These take two adjacent elements, from an even column.
  inline void load_pair(int row, int column, thread float (&values)[2]) const thread {
    UNROLL
    for (int i = 0; i < 2; ++i) values[i] = float(pointer(row, column)[i]);
  }

  inline void store_pair(int row, int column, thread const float (&values)[2]) const thread {
    UNROLL
    for (int i = 0; i < 2; ++i) pointer(row, column)[i] = T(values[i]);
  }

  // Rounds CHUNK values into the tile, at a column that is a multiple of CHUNK.
  inline void store_chunk(int row, int column, thread const float (&values)[CHUNK]) const thread {
    UNROLL
    for (int i = 0; i < CHUNK; ++i) pointer(row, column)[i] = T(values[i]);
  }

  // CUDA has a quicker way to dequantize codes of 4 bits.
  enum { PAIRS_OF_HALVES = false };
  inline void store_nibbles(int, int, uint, float, float) const thread {}

  // Copies CHUNK elements, or else as many zeros.
  template <typename Pointer>
  inline void start_chunk(int row, int column, Pointer from, bool exists) const thread {
    Pack<T, CHUNK> pack = {};
    if (exists) load(pack, from);
    UNROLL
    for (int i = 0; i < CHUNK; ++i) pointer(row, column)[i] = pack.item[i];
  }

  // As for a ResidentTile. The first column is a multiple of 8.
  template <typename Matrix>
  inline void start_load(Matrix from, int first_row, int first_column, Place place) const thread {
    load_elements(from, first_row, first_column, place);
  }

  // On CUDA, only this form takes rows that are strided or misaligned.
  template <typename Matrix>
  inline void load_elements(Matrix from, int first_row, int first_column, Place place) const thread {
    const int64_t stride = from.storage().column_stride;
    for (int index = place.index(); index < ROWS * COLUMNS / 8; index += THREADS) {
      const int row = index / (COLUMNS / 8), column = index % (COLUMNS / 8) * 8, start = first_column + column;
      const int count = first_row + row < from.rows ? from.columns() - start : 0;
      const auto line = from.row(first_row + row);
      Pack<T, 8> pack;
      if (count >= 8 && stride == 1) {
        load(pack, line + start);
      } else {
        for (int i = 0; i < 8; ++i) pack.item[i] = i < count ? line[(start + i) * stride] : T(0.0f);
      }
      UNROLL
      for (int i = 0; i < 8; ++i) pointer(row, column)[i] = pack.item[i];
    }
  }
};

inline void publish_tiles() { threadgroup_barrier(mem_flags::mem_threadgroup); }
inline void wait_for_tiles() { publish_tiles(); }

template <int PENDING>
inline void wait_for_batches() {
  wait_for_tiles();
}

template <typename T>
inline simdgroup_float8x8 as_matrix(T first, T second) {
  simdgroup_float8x8 matrix;
  matrix.thread_elements()[0] = float(first);
  matrix.thread_elements()[1] = float(second);
  return matrix;
}

inline void accumulate(thread float (&total)[2], simdgroup_float8x8 a, simdgroup_float8x8 b) {
  simdgroup_float8x8 sum = as_matrix(total[0], total[1]);
  simdgroup_multiply_accumulate(sum, a, b, sum);
  total[0] = sum.thread_elements()[0];
  total[1] = sum.thread_elements()[1];
}

// The 8 x 8 fragment of a tile that starts at this row and column.
template <typename Tile>
inline simdgroup_float8x8 fragment_at(Tile tile, int row, int column, Place place) {
  float pair[2];
  tile.load_pair(row + row_in_fragment(place), column + lane_column(place), pair);
  return as_matrix(pair[0], pair[1]);
}

template <typename Tile>
inline simdgroup_float8x8 fragment_at(Transposed<Tile> view, int row, int column, Place place) {
  const auto first = view.tile.pointer(column + lane_column(place), row + row_in_fragment(place));
  return as_matrix(first[0], first[Tile::PITCH]);
}

// Fragment k of the simdgroup's rows of a left operand.
template <typename Tile>
inline simdgroup_float8x8 left_fragment(thread const Tile& a, int k, Place place) {
  return fragment_at(a, 8 * place.simdgroup, 8 * k, place);
}

template <typename T, int ROWS, int K, int THREADS>
inline simdgroup_float8x8 left_fragment(thread const ResidentTile<T, ROWS, K, THREADS>& a, int k, Place) {
  return as_matrix(a.at[k][0], a.at[k][1]);
}

template <int K>
inline simdgroup_float8x8 left_fragment(thread const Accumulator<K>& a, int k, Place) {
  return as_matrix(a.at[k][0][0], a.at[k][0][1]);
}

template <int N, typename Left, typename Right>
inline void multiply_add(thread Accumulator<N>& c, Left a, Right b, Place place) {
  static_assert(int(Left::COLUMNS) == int(Right::ROWS) && Right::COLUMNS == N, "the shapes do not match");
  UNROLL
  for (int k = 0; k < Right::ROWS / 8; ++k) {
    const simdgroup_float8x8 left = left_fragment(a, k, place);
    UNROLL
    for (int i = 0; i < N / 8; ++i) accumulate(c.at[i][0], left, fragment_at(b, 8 * k, 8 * i, place));
  }
}

template <int N>
inline void finish_products(thread Accumulator<N>&) {}

template <typename... Results>
inline void finish_earlier_products(thread Results&...) {}

}  // namespace ops
