// Matrices in device memory. A loader needs `rows`, `columns()`, `row(index)` and `storage()`.
#pragma once

#include "../common/arguments.h"

namespace ops {

enum { ANY_WIDTH = 0 };  // for a matrix whose width is known only at run time

// A matrix with any strides. Its rows come in groups of GROUP, and there is one stride between groups
// and another inside a group. That lets one tile hold the rows of several heads.
template <typename Pointer, int GROUP, int WIDTH>
struct DeviceMatrix {
  Pointer base;
  int rows;
  int64_t outer_stride, inner_stride, column_stride;
  int width;  // if WIDTH is ANY_WIDTH

  inline int columns() const thread { return WIDTH == ANY_WIDTH ? width : WIDTH; }

  // Any index past the end gives the last row.
  inline Pointer row(int index) const thread {
    const uint r = minimum(index, rows - 1);
    return base + (int64_t(r / GROUP) * outer_stride + int64_t(r % GROUP) * inner_stride);
  }

  inline DeviceMatrix storage() const thread { return *this; }
};

template <int WIDTH = ANY_WIDTH, typename Pointer>
inline DeviceMatrix<Pointer, 1, WIDTH> row_major(Pointer base, int rows, int columns = WIDTH) {
  return {base, rows, columns, 0, 1, columns};
}

// A matrix whose row i is row indices[i] of another. The indices must not be negative.
template <typename Source, typename Indices>
struct GatheredMatrix {
  Source source;
  Indices indices;
  int rows;

  inline int columns() const thread { return source.columns(); }
  inline auto row(int index) const thread { return source.row(int(indices[minimum(index, rows - 1)])); }
  inline Source storage() const thread { return source; }
};

template <typename Source, typename Indices>
inline GatheredMatrix<Source, Indices> gathered(Source source, Indices indices, int rows) {
  return {source, indices, rows};
}

}  // namespace ops
