// Very many narrow rows.
//
// Read in place, most such rows would take a load for each element. But a threadgroup's rows are
// adjacent in memory, so it copies them all into threadgroup memory with wide loads, works on them
// there, and writes them back with wide stores. Config::LANES lanes share a row, and each takes up to
// Config::LANE_VALUES of its elements. `x`, `y` and `out` have one type, and there is no mask.
#pragma once

#include "merge.h"
#include "row.h"

namespace ops {

template <typename T>
inline float staged_value(threadgroup T* rows, int index) {
  return float(rows[index]);
}
inline float staged_value(threadgroup Absent*, int) { return 0.0f; }

template <typename Config, typename Op, typename Args>
struct StagedRows {
  typedef typename Config::Offset Offset;
  typedef typename Config::X X;
  enum { WIDTH = Config::WIDTH, PACKS = Config::PACKS, THREADS = Config::THREADS, STEP = THREADS * WIDTH };
  enum { LANES = Config::LANES, VALUES = Config::LANE_VALUES };
  enum { LINES = THREADS / LANES, PASSES = PACKS * WIDTH / VALUES };  // A pass takes a row for each line.

  Args args;
  Place place;
  threadgroup uint* memory;
  Offset first, start;  // the threadgroup's first row, and where that starts in x, y and out
  int rows, columns;
  int packed;  // how many of the threadgroup's elements lie in whole packs

  // These belong to the row of the current pass.
  Op op;
  Offset number;
  bool exists, is_read;
  int origin;  // where the lane's first element is staged
  Score scores[VALUES];

  inline threadgroup X* x() const thread { return reinterpret_cast<threadgroup X*>(memory); }

  inline threadgroup typename Config::Y* y() const thread {
    return reinterpret_cast<threadgroup typename Config::Y*>(memory + 4 * PACKS * THREADS);
  }

  inline int lane() const thread { return uint(place.index()) % LANES; }

  // Whether the lane has an element number i in each row.
  inline bool has(int i) const thread { return i < Config::MIN_VALUES || lane() + i * LANES < columns; }

  template <typename T, typename Pointer>
  inline void copy_tail(threadgroup T* to, Pointer from) const thread {
    const int index = packed + place.index();
    if (index < rows * columns) to[index] = from[start + index];
  }

  inline void copy_tail(threadgroup Absent*, Absent) const thread {}

  // Stages the threadgroup's rows, and says whether it has any.
  inline bool load() thread {
    const RowShape<Config> shape(args.x_shape);
    first = Offset(place.group()) * (LINES * PASSES);
    if (first >= shape.rows) return false;
    columns = shape.columns, start = first * columns;
    rows = int(minimum(shape.rows - first, Offset(LINES * PASSES)));
    packed = rows * columns & -WIDTH;
    InputTiles<Config> scratch;
    const int own = place.index() * WIDTH;
    scratch.start_caching(memory + 4 * place.index(), 4 * THREADS, 0, args, start + own, int(STEP), packed - own);
    commit_copies();
    prefetch_ahead<Config>(args, place, start, Offset(packed), shape.rows * columns);
    copy_tail(x(), args.x);
    copy_tail(y(), args.y);
    wait_for_copies(0);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    return true;
  }

  // Lanes beyond the last row stay for the shuffles, on a row of no columns.
  inline void score_row(int pass) thread {
    const int line = uint(place.index()) / LANES;
    const int row = Config::ADJACENT_ROWS ? line * PASSES + pass : pass * LINES + line;
    exists = row < rows, number = exists ? first + row : first, origin = row * columns + lane();
    typename Config::Scoring scoring;
    scoring.begin(args, number);
    op = Op();
    is_read = op.begin(args, number) && exists;
    UNROLL
    for (int i = 0; i < VALUES; ++i) {
      const int at = origin + i * LANES;
      scores[i] = Config::Scoring::hidden();
      if (is_read && has(i)) scores[i] = scoring.score(staged_value(x(), at), staged_value(y(), at));
    }
  }

  // The results take the place of the row's elements of x.
  inline void write_row(device X*) const thread {
    UNROLL
    for (int i = 0; i < VALUES; ++i) {
      const X result = X(op.result(scores[i], lane() + i * LANES));
      if (exists && has(i)) x()[origin + i * LANES] = result;
    }
  }

  inline void store(device X* out) const thread {
    threadgroup_barrier(mem_flags::mem_threadgroup);
    UNROLL
    for (int p = 0; p < PACKS; ++p) {
      const int at = p * STEP + place.index() * WIDTH;
      if (at < packed) copy_pack<WIDTH>(out + (start + at), x() + at);
    }
    const int index = packed + place.index();
    if (index < rows * columns) out[start + index] = x()[index];
  }

  inline void write_row(Absent) const thread {}
  inline void store(Absent) const thread {}

  inline void reduce_row(int pass) thread {
    score_row(pass);
    typename Op::Accumulator accumulator;
    accumulator.raise(scores);
    UNROLL
    for (int i = 0; i < VALUES; ++i) {
      if (is_read && has(i)) accumulator.add(scores[i]);
    }
    if (LANES > 1) accumulator.merge(SomeLanes{1, LANES});
    op.finish(args, number, accumulator, exists && lane() == 0);
    write_row(args.out);
  }
};

template <typename Config, typename Op, typename Args>
inline void reduce_staged(thread const Args& args, Place place, threadgroup uint* memory) {
  typedef StagedRows<Config, Op, Args> Rows;
  enum { UNROLLED = Rows::VALUES == 1 ? 8 : 1 };  // For one value, the loop would cost as much as the row.
  Rows rows = {args, place, memory};
  if (!rows.load()) return;
  NO_UNROLL
  for (int pass = 0; pass < Rows::PASSES; pass += UNROLLED) {
    UNROLL
    for (int i = 0; i < UNROLLED; ++i) rows.reduce_row(pass + i);
  }
  rows.store(args.out);
}

// Runs an op that reduces nothing.
template <typename Config, typename Op, typename Args>
inline void map_staged(thread const Args& args, Place place, threadgroup uint* memory) {
  typedef StagedRows<Config, Op, Args> Rows;
  Rows rows = {args, place, memory};
  if (!rows.load()) return;
  NO_UNROLL
  for (int pass = 0; pass < Rows::PASSES; ++pass) {
    rows.score_row(pass);
    rows.write_row(args.out);
  }
  rows.store(args.out);
}

}  // namespace ops
