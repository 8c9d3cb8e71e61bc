// Puts zeros in place of a block's keys that no query sees or, if BY_KEYS, of its queries that see no
// key. Their weights are 0 already, but they may hold NaN, which a weight of 0 does not cancel.
#pragma once

#include "loaders.h"
#include "mask.h"

namespace ops {

template <typename C, typename Args>
inline bool is_hidden_by_mask(Problem<C>, thread const Args&, Absent, int) {
  return false;
}

template <typename C, typename Args, typename Pointer>
inline bool is_hidden_by_mask(Problem<C> problem, thread const Args& args, Pointer seen, int column) {
  const auto queries = query_input<1>(problem, seen, args.seen_strides);
  const auto keys = key_input<1>(problem, seen, args.seen_strides);
  return !*(C::BY_KEYS ? queries.row(column) : keys.row(column));
}

template <typename C, typename Args>
inline bool is_unseen(thread const Mask<C>& mask, thread const Args& args, int column) {
  const Problem<C> problem = mask.problem;
  if (is_hidden_by_mask(problem, args, args.seen, column)) return true;
  if (!C::SEGMENTS) return false;
  const typename C::Id id = mask.id_of(args.column_ids, column, problem.columns(), Problem<C>::COLUMN_GROUP);
  if (id < 0) return true;
  // Where queries and keys share their ids, a key sees itself, unless it comes before all the queries.
  if (!C::PAIR_OF_IDS && (C::BY_KEYS || column >= problem.keys - problem.queries)) return false;
  const auto rows = stored_summary<typename C::Id, Problem<C>::ROW_GROUP>(args.row_summaries, problem.batch,
                                                                          problem.rows(), problem.rows_of_tile());
  return !rows.may_hold(id);
}

// Each simdgroup clears its share of the row.
template <typename Tile>
inline void clear_row(Tile tile, int row, Place place) {
  const float zeros[2] = {0.0f, 0.0f};
  NO_UNROLL
  for (int column = 2 * place.simdgroup; column < Tile::COLUMNS; column += Tile::THREADS / 16) {
    tile.store_pair(row, column, zeros);
  }
}

inline void clear_row(Absent, int, Place) {}

// For one or two tiles whose rows are the block's columns from `start` on. Every simdgroup tests all of
// those, so that all agree on whether to wait.
template <typename C, typename Args, typename Tile, typename Other = Absent>
inline void clear_unseen(ScoreBlock block, int start, thread const Mask<C>& mask, thread const Args& args, Tile tile,
                         Other other = {}) {
  if (!C::MASKED && !(C::SKIPS && !C::SHARED_PROMPTS && block.mixed)) return;
  bool found = false;
  NO_UNROLL
  for (int row = mask.place.lane; row < Tile::ROWS; row += 32) {
    if (!is_unseen(mask, args, block.index * C::BLOCK + start + row)) continue;
    found = true;
    clear_row(tile, row, mask.place), clear_row(other, row, mask.place);
  }
  if (simd_any(found)) wait_for_tiles();
}

template <typename C, typename Args>
inline void clear_unseen(Stages<C> stages, int stage, ScoreBlock block, thread const Mask<C>& mask,
                         thread const Args& args) {
  clear_unseen(block, 0, mask, args, stages.key_sized.at(stage), stages.value_sized.at(stage));
}

}  // namespace ops
