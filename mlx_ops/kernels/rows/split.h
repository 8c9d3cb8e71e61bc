// Rows that are split over several threadgroups, which the grid's x axis counts.
//
// A reduction takes two launches. reduce_splits() writes each split's partial to a workspace of
// shape (rows, splits, floats), and merge_splits() combines them and writes the results.
#pragma once

#include "merge.h"
#include "row.h"

namespace ops {

// A thread's number among all those of its row.
template <typename Config>
inline typename Config::Column index_in_row(Place place, uint split) {
  return typename Config::Column(split) * place.width + place.index();
}

template <typename Config, typename Op, typename Args>
inline Row<Config, Args> begin_split(thread const Args& args, Place place, typename Config::Column columns,
                                     thread Op& op) {
  const typename Config::Offset number = place.split_group();
  Row<Config, Args> row(args, number, columns, typename Config::Column(place.grid_x) * place.width);
  if (!op.begin(args, number)) row.visible = 0;
  return row;
}

template <typename Config, typename Op, typename Args>
inline void reduce_splits(thread const Args& args, Place place, threadgroup uint* memory) {
  typedef typename Op::Accumulator Accumulator;
  const RowShape<Config> shape(args.x_shape);
  const typename Config::Offset number = place.split_group();
  if (number >= shape.rows) return;
  Op op;
  Row<Config, Args> row = begin_split<Config>(args, place, shape.columns, op);
  Accumulator accumulator = row.template accumulate<Accumulator>(index_in_row<Config>(place, place.x));
  merge_threadgroup(accumulator, place, partials_in<Config, Op>(memory));
  if (place.index() == 0) Partials<Accumulator>::store(args.workspace, number * place.grid_x + place.x, accumulator);
}

// There are no more splits than threads in a threadgroup. An op without `out` runs one threadgroup a row.
template <typename Config, typename Op, typename Args>
inline void merge_splits(thread const Args& args, Place place, threadgroup uint* memory) {
  typedef typename Op::Accumulator Accumulator;
  const RowShape<Config> shape(args.x_shape);
  const typename Config::Offset number = place.split_group();
  if (number >= shape.rows) return;
  Op op;
  Row<Config, Args> row = begin_split<Config>(args, place, shape.columns, op);
  const typename Config::Column index = index_in_row<Config>(place, place.x);
  const int splits = args.workspace_shape.sizes[1];
  Accumulator accumulator;
  if (place.index() < splits)
    accumulator = Partials<Accumulator>::load(args.workspace, number * splits + place.index());
  row.read_first_tile(index);
  merge_threadgroup(accumulator, place, partials_in<Config, Op>(memory));
  op.finish(args, number, accumulator, index == 0);
  row.write(args.out, op, index);
}

// Runs an op that reduces nothing, and so needs only one launch.
template <typename Config, typename Op, typename Args>
inline void map_splits(thread const Args& args, Place place, threadgroup uint*) {
  const RowShape<Config> shape(args.x_shape);
  if (typename Config::Offset(place.split_group()) >= shape.rows) return;
  Op op;
  Row<Config, Args> row = begin_split<Config>(args, place, shape.columns, op);
  row.read_first_tile(index_in_row<Config>(place, place.x));
  row.write(args.out, op, index_in_row<Config>(place, place.x));
}

}  // namespace ops
