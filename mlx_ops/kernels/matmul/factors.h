// Turns the arrays and settings of one factor into what add_product() takes.
//
// A launch gives each factor a struct, such as args.left0, in which any array may be Absent:
//
//   weight, scales, biases, global_scale  the matrix, as mx.quantize makes it if it has scales
//   rows, columns                         its size
//   indices                               its rows, in the order in which they are taken
//
// A precise factor holds floats that must keep their precision, as split.h describes. It also has:
//
//   second, third, fourth  more matrices, whose columns follow those of `weight`
//   scale                  multiplies every element
//   across, along          how far the factor is moved across the sum, and along it
//   splits, step, offset   with F::SUMS, the matrix is the sum of `splits` partials, `step` floats apart
//   sum                    an output for that sum
//
// F has the compile-time choices, which `Blocking.choices` in Python lists.
#pragma once
#include "work.h"

namespace ops {

template <bool VALUE>
struct Flag {};

template <typename Pointer>
inline float global_factor(Pointer scales, int index) {
  return scales[index] / (6.0f * 448.0f);
}  // NVFP4's range
inline float global_factor(Absent, int) { return 1.0f; }

template <typename Pointer, typename Other>
inline Pointer given_or(Pointer given, Other) {
  return given;
}
template <typename Other>
inline Other given_or(Absent, Other other) {
  return other;
}

// Matrix number `index` of a factor, as far as row `rows`.
template <typename F, typename Given>
inline auto stored_matrix(Given given, int index, int rows, Absent) {
  return matrix_at(given.weight, index, rows, given.columns);
}
template <typename F, typename Given, typename Scales>
inline auto stored_matrix(Given given, int index, int rows, Scales scales) {
  const int columns = given.columns, groups = quotient(columns, int(F::GROUP_SIZE));
  return quantized<F::BITS, F::GROUP_SIZE, F::MODE>(
      matrix_at(given.weight, index, rows, quotient(columns, 32) * F::BITS), matrix_at(scales, index, rows, groups),
      matrix_at(given_or(given.biases, scales), index, rows, groups), columns,
      global_factor(given.global_scale, index));
}

template <typename F, typename Given>
inline auto taken_rows(Given given, int index, int rows, Absent) {
  return stored_matrix<F>(given, index, rows, given.scales);
}
template <typename F, typename Given, typename Indices>
inline auto taken_rows(Given given, int index, int rows, Indices indices) {
  return gathered(matrix_at(given.weight, index, given.rows, given.columns), indices, rows);
}

template <typename F, typename Tile, typename Given, typename Matrix>
inline auto placed(Given, Matrix matrix, int first, int start, Flag<false>) {
  return factor<Tile, F::TRANSPOSED>(matrix, first, start, F::DEPTH);
}
template <typename F, typename Tile, typename Given, typename Matrix>
inline auto placed(Given given, Matrix matrix, int first, int start, Flag<true>) {
  const auto base = matrix.base + (F::SUMS ? given.offset : 0);
  const decltype(base + 0) bases[] = {base, given_or(given.second, base), given_or(given.third, base),
                                      given_or(given.fourth, base)};
  const auto floats = concatenated<F::ARRAYS, F::SUMS>(bases, matrix.rows, matrix.columns(), given.splits, given.step);
  return factor<Tile, F::TRANSPOSED>(split<F::COPIES, F::LOW_COPY, F::COPIES_IN_A_ROW>(floats, given.scale),
                                     first - given.across, start - given.along, F::DEPTH);
}

// A factor ends where its group does, so that the rest of its tile is zero.
template <typename C, typename F, typename Given>
inline auto factor_of(Given given, Work work) {
  typedef SharedTile<typename F::Element, F::TILE_ROWS, F::TILE_COLUMNS, C::THREADS> Tile;
  const int rows = C::SUMS_GROUP_ROWS ? work.end : F::IS_RIGHT || F::TRANSPOSED ? int(given.rows) : work.end_row;
  const auto matrix = taken_rows<F>(given, F::PER_GROUP ? work.group : 0, rows, given.indices);
  return placed<F, Tile>(given, matrix, F::IS_RIGHT ? work.first_column : work.first_row, work.start,
                         Flag<F::PRECISE>());
}

// Writes the threadgroup's rows of a left factor that came as partials. All column tiles share that work.
template <typename C, typename Given>
inline void store_sum(Given, Absent, Work, int, Place) {}
template <typename C, typename Given>
inline void store_sum(Given given, device float* sum, Work work, int column_tiles, Place place) {
  const int64_t first = work.first_row * given.columns;
  const int count = minimum(work.end_row - work.first_row, int(C::ROWS)) * int(given.columns);
  NO_UNROLL
  for (int i = work.column_tile * C::THREADS + place.index(); i < count; i += column_tiles * C::THREADS) {
    const auto partials = given.weight + (given.offset + first + i);
    float total = partials[0];
    for (int split = 1; split < given.splits; ++split) total += partials[split * given.step];
    sum[first + i] = total;
  }
}

}  // namespace ops
