// The operations that matrix.h lists, on simdgroup_matrix. Operands are widened to float.
//
// Metal's specification leaves open which lane holds which element. This is the layout on which
// MLX's own kernels rely.
#pragma once

#include <metal_simdgroup_matrix>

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
inline bool allows_wide_loads(Matrix matrix) { return matrix.column_stride == 1; }

template <typename T, int N, typename Pointer>
inline void load_wide(thread Pack<T, N>& pack, Pointer from) { load(pack, from); }

inline uint and_or(uint bits, uint kept, uint set) { return (bits & kept) | set; }

inline int not_hoisted(int x) { return x; }

// It lives in registers, which leaves Metal's 32 KB to the shared tiles.
template <typename T, int ROWS, int COLUMNS, int THREADS>
struct ResidentTile {
  enum { WORDS = 0 };
  threadgroup uint* memory;
  T at[COLUMNS / 8][2];

  // Takes the rows from `first` on. What lies outside the matrix is zero.
  template <typename Pointer, int GROUP, int WIDTH>
  inline void start_load(DeviceMatrix<Pointer, GROUP, WIDTH> from, int first, Place place) thread {
    const int row = first + lane_row(place);
    const Pointer line = from.row(row);
    EACH_ELEMENT(COLUMNS, i, r, c) {
      const int column = lane_column(place) + 8 * i + c;
      at[i][c] = row < from.rows && column < WIDTH ? line[column * from.column_stride] : T(0.0f);
    }
  }
};

// Rows are padded by 16 bytes, so that the lanes of a simdgroup read different banks.
template <typename T, int ROWS, int COLUMNS, int THREADS>
struct SharedTile {
  enum { CHUNK = 8, PITCH = COLUMNS + 16 / sizeof(T), WORDS = ROWS * PITCH * sizeof(T) / 4 };
  threadgroup uint* memory;

  inline threadgroup T* row(int index) const thread {
    return reinterpret_cast<threadgroup T*>(memory) + index * PITCH;
  }

  // Rounds CHUNK values into the tile, at a column that is a multiple of CHUNK.
  inline void store_chunk(int r, int column, thread const float (&values)[CHUNK]) const thread {
    UNROLL for (int i = 0; i < CHUNK; ++i) row(r)[column + i] = T(values[i]);
  }

  template <typename Pointer, int GROUP, int WIDTH>
  inline void start_load(DeviceMatrix<Pointer, GROUP, WIDTH> from, int first, Place place) const thread {
    for (int index = place.index(); index < ROWS * COLUMNS / 8; index += THREADS) {
      const int r = index / (COLUMNS / 8), column = index % (COLUMNS / 8) * 8;
      const int count = first + r < from.rows ? WIDTH - column : 0;
      const Pointer line = from.row(first + r);
      Pack<T, 8> pack;
      if (count >= 8 && from.column_stride == 1) {
        load(pack, line + column);
      } else {
        for (int i = 0; i < 8; ++i) pack.item[i] = i < count ? line[(column + i) * from.column_stride] : T(0.0f);
      }
      UNROLL for (int i = 0; i < 8; ++i) row(r)[column + i] = pack.item[i];
    }
  }
};

inline void wait_for_tiles() { threadgroup_barrier(mem_flags::mem_threadgroup); }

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

template <typename T, int ROWS, int N, int K, int THREADS>
inline void multiply_transposed(thread Accumulator<N>& result, thread const ResidentTile<T, ROWS, K, THREADS>& a,
                                SharedTile<T, N, K, THREADS> b, Place place) {
  threadgroup const T* origin = b.row(lane_column(place)) + row_in_fragment(place);
  const int pitch = SharedTile<T, N, K, THREADS>::PITCH;
  result.clear();
  UNROLL for (int k = 0; k < K / 8; ++k) {
    const simdgroup_float8x8 left = as_matrix(a.at[k][0], a.at[k][1]);
    UNROLL for (int i = 0; i < N / 8; ++i) {
      const int at = 8 * i * pitch + 8 * k;
      accumulate(result.at[i][0], left, as_matrix(origin[at], origin[at + pitch]));
    }
  }
}

template <typename T, int N, int K, int THREADS>
inline void multiply_add(thread Accumulator<N>& total, thread const Accumulator<K>& a,
                         SharedTile<T, K, N, THREADS> b, Place place) {
  UNROLL for (int k = 0; k < K / 8; ++k) {
    const simdgroup_float8x8 left = as_matrix(a.at[k][0][0], a.at[k][0][1]);
    threadgroup const T* line = b.row(8 * k + row_in_fragment(place)) + lane_column(place);
    UNROLL for (int i = 0; i < N / 8; ++i) accumulate(total.at[i][0], left, as_matrix(line[8 * i], line[8 * i + 1]));
  }
}

template <int N>
inline void finish_products(thread Accumulator<N>&) {}

}  // namespace ops
