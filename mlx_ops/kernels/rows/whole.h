// Rows that one threadgroup takes whole. With Config::SHORT_ROWS it takes place.height of them,
// and each belongs to place.width lanes of one simdgroup.
#pragma once

#include "merge.h"
#include "row.h"

namespace ops {

// A thread's row, and its number among the threads of that row.
template <typename Config>
struct Assignment {
  typename Config::Offset row;
  typename Config::Column index;

  inline Assignment(Place place) thread
      : row(Config::SHORT_ROWS ? typename Config::Offset(place.group()) * place.height + place.line() : place.group()),
        index(Config::SHORT_ROWS ? place.column() : place.index()) {}
};

template <typename Config, typename Op, typename Args>
inline void reduce_rows(thread const Args& args, Place place, threadgroup uint* memory) {
  typedef typename Config::Offset Offset;
  const RowShape<Config> shape(args.x_shape);
  const Assignment<Config> mine(place);

  // Lanes beyond the last row stay for the shuffles, on a row of no columns.
  const bool exists = mine.row < shape.rows;
  if (!exists && !Config::SHORT_ROWS) return;
  const Offset number = exists ? mine.row : 0;
  Row<Config, Args> row(args, number, exists ? shape.columns : 0, place.width);
  row.use_cache(memory + Config::PARTIAL_WORDS, place);
  prefetch_ahead<Config>(args, place, row.start, Offset(shape.columns * place.height), shape.rows * shape.columns);

  Op op;
  if (!op.begin(args, number)) row.visible = 0;
  typename Op::Accumulator accumulator = row.template accumulate<typename Op::Accumulator>(mine.index);
  if (!Config::SHORT_ROWS) {
    merge_threadgroup(accumulator, place, partials_in<Config, Op>(memory));
  } else if (place.width == 32) {
    accumulator.merge(AllLanes());
  } else {
    accumulator.merge(SomeLanes{1, place.width});
  }
  op.finish(args, number, accumulator, exists && mine.index == 0);
  row.write(args.out, op, mine.index);
}

// Runs an op that reduces nothing.
template <typename Config, typename Op, typename Args>
inline void map_rows(thread const Args& args, Place place, threadgroup uint*) {
  typedef typename Config::Offset Offset;
  const RowShape<Config> shape(args.x_shape);
  const Assignment<Config> mine(place);
  if (mine.row >= shape.rows) return;
  Row<Config, Args> row(args, mine.row, shape.columns, place.width);
  prefetch_ahead<Config>(args, place, row.start, Offset(shape.columns * place.height), shape.rows * shape.columns);

  Op op;
  if (!op.begin(args, mine.row)) row.visible = 0;
  row.read_first_tile(mine.index);
  row.write(args.out, op, mine.index);
}

}  // namespace ops
