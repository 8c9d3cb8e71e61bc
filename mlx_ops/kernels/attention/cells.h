// The table of a block mask or a mask array. It has the flags of each square cell of the scores.
//
// The cells do not depend on any kernel's tiling, so one table serves both passes.
#pragma once

#include "variants.h"

namespace ops {

enum { CELL = 64 };

// A cell without SHOWS is skipped, and in one without CHANGES the mask is not evaluated.
enum CellFlags { SHOWS = 1, CHANGES = 2 };

inline uint flags_of(bool visible) { return visible ? SHOWS : CHANGES; }

template <typename T>
inline uint flags_of(T bias) {
  return (float(bias) != -INFINITY ? SHOWS : 0) | (float(bias) != 0.0f ? CHANGES : 0);
}

// The flags of all cells that these query rows and keys touch. A launch without a table has nothing to change.
template <typename C, typename Args>
inline uint flags_in(Problem<C>, thread const Args&, Absent, Span, Span) {
  return SHOWS;
}

template <typename C, typename Args, typename Pointer>
inline uint flags_in(Problem<C> problem, thread const Args& args, Pointer cells, Span query_rows, Span keys) {
  // A mask array's table is made after keys are dropped, and a block mask's before.
  const uint query = int(args.first_query), key = int(args.first_key) + (C::MASK_MOD ? int(args.dropped_keys) : 0);
  const uint top = (query + uint(query_rows.begin) / C::GROUP) / CELL, left = (key + keys.begin) / CELL;
  const uint bottom = (query + uint(query_rows.end - 1) / C::GROUP) / CELL, right = (key + keys.end - 1) / CELL;
  constant const int64_t* strides = args.cells_strides;
  const int heads = strides[1] == 0 ? 1 : int(C::GROUP);
  uint flags = 0;
  NO_UNROLL
  for (int h = 0; h < heads; ++h) {
    const Pointer table = cells + (not_hoisted(problem.batch) * strides[0] + (problem.head + h) * strides[1]);
    NO_UNROLL
    for (uint i = top; i <= bottom; ++i) {
      NO_UNROLL
      for (uint j = left; j <= right; ++j) flags |= table[i * strides[2] + j * strides[3]];
    }
  }
  return flags;
}

// A mask array, in the form of a `mask_mod`.
struct MaskArray {
  template <typename Args>
  static inline auto value(thread const Args& args, Position at) {
    constant const int64_t* strides = args.mask_strides;
    return args.mask[at.b * strides[0] + at.h * strides[1] + at.i * strides[2] + at.j * strides[3]];
  }
};

// Makes the table for args.queries queries from args.first_query on. A simdgroup takes a cell.
template <typename Rule, typename Args>
inline void summarize_cells(thread const Args& args, Place place) {
  enum { ROWS_AT_ONCE = 8 };
  const int queries = int(args.queries), keys = int(args.keys), heads = int(args.heads);
  const uint index = place.group() * (place.width / 32) + place.simdgroup;
  const uint columns = ceil_div(keys, CELL), rows = ceil_div(queries, CELL), matrix = index / columns / rows;
  if (matrix >= uint(args.batches) * heads) return;
  const int top = index / columns % rows * CELL, left = index % columns * CELL;
  uint flags = 0;
  NO_UNROLL
  for (int first = top; first < minimum(top + int(CELL), queries) && flags != (SHOWS | CHANGES);
       first += ROWS_AT_ONCE) {
    UNROLL
    for (int n = 0; n < ROWS_AT_ONCE * CELL / 32; ++n) {
      const int i = minimum(first + n / (CELL / 32), queries - 1);
      const int j = minimum(left + n % (CELL / 32) * 32 + place.lane, keys - 1);
      flags |= flags_of(Rule::value(args, {int(matrix / heads), int(matrix % heads), int(args.first_query) + i, j}));
    }
    flags = (simd_any((flags & SHOWS) != 0) ? SHOWS : 0) | (simd_any((flags & CHANGES) != 0) ? CHANGES : 0);
  }
  if (place.lane == 0) args.cells[index] = uint8_t(flags);
}

// Finds which queries see a key, and which keys a query sees. A simdgroup takes one of either, and evaluates the
// rule only in cells that show some of their scores, until it finds a visible one.
template <typename Rule, typename Args>
inline void find_seen(thread const Args& args, Place place) {
  const int queries = int(args.queries), keys = int(args.keys), heads = int(args.heads);
  const uint index = place.group() * (place.width / 32) + place.simdgroup, matrix = index / uint(queries + keys);
  if (matrix >= uint(args.batches) * heads) return;
  const int place_in_matrix = index % uint(queries + keys);
  const bool is_query = place_in_matrix < queries;
  const int own = is_query ? place_in_matrix : place_in_matrix - queries, others = is_query ? keys : queries;
  const int64_t columns = ceil_div(keys, CELL), first_cell = matrix * columns * ceil_div(queries, CELL);
  bool seen = false;
  for (int first = 0; first < others && !seen; first += 32 * CELL) {
    const int cell = minimum(first + place.lane * CELL, others - 1) / CELL;
    const uint flags = args.cells[first_cell + (is_query ? own / CELL * columns + cell : cell * columns + own / CELL)];
    seen = simd_any(flags == SHOWS);
    for (uint left = ballot((flags & SHOWS) != 0); left != 0 && !seen; left &= left - 1) {
      UNROLL
      for (int n = 0; n < CELL; n += 32) {
        const int other = minimum(first + ctz(int(left)) * CELL + n + place.lane, others - 1);
        seen |= Rule::value(args,
                            {int(matrix / heads), int(matrix % heads), is_query ? own : other, is_query ? other : own});
      }
      seen = simd_any(seen);
    }
  }
  if (place.lane != 0) return;
  if (is_query) args.seeing_queries[int64_t(matrix) * queries + own] = seen;
  else args.seen_keys[int64_t(matrix) * keys + own] = seen;
}

}  // namespace ops
