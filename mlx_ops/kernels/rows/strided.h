// Rows along the last axis but one, read in place without a transpose.
//
// `x` is seen as (outer, length, inner), with inner a multiple of WIDTH. One pack holds an element
// of each of WIDTH neighbouring rows. A threadgroup takes place.width packs side by side, and its
// place.height lines of threads share their length. Of each thread's tiles the first
// REGISTER_TILES wait for the write in registers and the next CACHED_TILES in threadgroup memory.
// Any others are read again.
#pragma once

#include "merge.h"
#include "row.h"

namespace ops {

template <typename Config, typename Op, typename Args>
struct StridedRows {
  typedef typename Config::Offset Offset;
  enum { WIDTH = Config::WIDTH, PACKS = Config::PACKS };
  enum { IN_REGISTERS = Config::REGISTER_TILES, CACHED = Config::CACHED_TILES };

  Args args;
  typename Config::Scoring scoring;
  Op ops[WIDTH];
  Offset row;         // the first of this thread's WIDTH rows
  Offset first, end;  // Its packs lie in this range of x, `step` apart.
  Offset step;
  bool exists;
  threadgroup uint* cache;
  int pitch;
  InputTiles<Config> kept[IN_REGISTERS > 0 ? IN_REGISTERS : 1];

  // Threads beyond the last row stay for the barriers, on an empty range.
  inline StridedRows(thread const Args& given, Place place, threadgroup uint* memory) thread : args(given) {
    const int length = args.x_shape.from_end(1), inner = args.x_shape.from_end(0);
    const uint across = uint(inner - 1) / uint(place.width * WIDTH) + 1;
    const Offset outer = place.group() / across;
    const Offset position = Offset(place.group() % across * place.width + place.column()) * WIDTH;
    exists = position < inner && outer < args.x_shape.template leading<Offset>(2);
    row = exists ? outer * inner + position : 0;
    first = exists ? (outer * length + place.line()) * inner + position : 0;
    end = exists ? (outer + 1) * length * inner : 0;
    step = Offset(place.height) * inner;
    cache = memory + Config::PARTIAL_WORDS + 4 * place.index(), pitch = 4 * place.width * place.height;
    scoring.begin(args);
    UNROLL
    for (int i = 0; i < WIDTH; ++i) ops[i].begin(args, row + i);
  }

  inline int tiles() const thread { return first < end ? int(quotient(end - first - 1, step * PACKS)) + 1 : 0; }

  inline Offset start_of(int tile) const thread { return first + tile * step * PACKS; }

  inline bool is_cached(int tile) const thread {
    return CACHED > 0 && tile >= IN_REGISTERS && tile < IN_REGISTERS + CACHED;
  }

  inline void load(int tile, thread InputTiles<Config>& inputs) const thread {
    if (is_cached(tile)) inputs.load_cached(cache, pitch, tile - IN_REGISTERS, step, end - start_of(tile));
    else inputs.load(args, start_of(tile), step, end - start_of(tile));
  }

  inline Score score(thread const InputTiles<Config>& inputs, int p, int i) const thread {
    return scoring.score(float(inputs.x.at(p, i)), to_float(inputs.y.at(p, i)));
  }

  template <typename Accumulator>
  inline void add_tile(int tile, thread const InputTiles<Config>& inputs,
                       thread Accumulator (&accumulators)[WIDTH]) const thread {
    const Offset limit = end - start_of(tile);
    UNROLL
    for (int i = 0; i < WIDTH; ++i) {
      Score scores[PACKS];
      UNROLL
      for (int p = 0; p < PACKS; ++p) scores[p] = p * step < limit ? score(inputs, p, i) : hidden_score();
      accumulators[i].raise(scores);
      UNROLL
      for (int p = 0; p < PACKS; ++p) accumulators[i].add(scores[p]);
    }
  }

  // All the loads start before any tile is used, and the tiles are used in the same order.
  template <typename Accumulator>
  inline void accumulate(thread Accumulator (&accumulators)[WIDTH]) thread {
    const int count = tiles(), cached = minimum(count - IN_REGISTERS, int(CACHED));
    InputTiles<Config> inputs;
    UNROLL
    for (int tile = 0; tile < IN_REGISTERS; ++tile) load(tile, kept[tile]);
    NO_UNROLL
    for (int slot = 0; slot < cached; ++slot, commit_copies()) {
      const Offset start = start_of(IN_REGISTERS + slot);
      inputs.start_caching(cache, pitch, slot, args, start, step, end - start);
    }
    UNROLL
    for (int tile = 0; tile < IN_REGISTERS; ++tile) add_tile(tile, kept[tile], accumulators);
    NO_UNROLL
    for (int tile = IN_REGISTERS; tile < count; ++tile) {
      if (is_cached(tile)) wait_for_copies(IN_REGISTERS + cached - 1 - tile);
      load(tile, inputs);
      add_tile(tile, inputs, accumulators);
    }
  }

  template <typename T>
  inline void write_tile(device T* out, int tile, thread const InputTiles<Config>& inputs) const thread {
    UNROLL
    for (int p = 0; p < PACKS; ++p) {
      if (p * step < end - start_of(tile)) {
        float values[WIDTH];
        UNROLL
        for (int i = 0; i < WIDTH; ++i) values[i] = ops[i].result(score(inputs, p, i), 0);
        store(out + start_of(tile) + p * step, values);
      }
    }
  }

  // It goes backwards, since what was read last is likeliest to be in L2.
  template <typename T>
  inline void write(device T* out) const thread {
    UNROLL
    for (int tile = 0; tile < IN_REGISTERS; ++tile) write_tile(out, tile, kept[tile]);
    NO_UNROLL
    for (int tile = tiles() - 1; tile >= IN_REGISTERS; --tile) {
      InputTiles<Config> inputs;
      load(tile, inputs);
      write_tile(out, tile, inputs);
    }
  }

  inline void write(Absent) const thread {}
};

// Gives every thread the accumulators of its whole rows. `partials` has room for those of every
// simdgroup, and one more set.
template <typename Accumulator, int WIDTH>
inline void merge_lines(thread Accumulator (&accumulators)[WIDTH], Place place, threadgroup float* partials) {
  typedef Partials<Accumulator> Memory;
  const int simdgroups = place.width * place.height / 32, rows = place.width * WIDTH;
  UNROLL
  for (int i = 0; i < WIDTH; ++i) accumulators[i].merge(SomeLanes{place.width, 32});
  if (simdgroups == 1) return;

  // Each row has an entry for every simdgroup, and then one for their total.
  const int entries = simdgroups + 1, mine = place.column() * WIDTH;
  if (place.lane < place.width) {
    UNROLL
    for (int i = 0; i < WIDTH; ++i) Memory::store(partials, (mine + i) * entries + place.simdgroup, accumulators[i]);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  NO_UNROLL
  for (int row = place.simdgroup; row < rows; row += simdgroups) {
    Accumulator total;
    if (place.lane < simdgroups) total = Memory::load(partials, row * entries + place.lane);
    total.merge(AllLanes());
    if (place.lane == 0) Memory::store(partials, row * entries + simdgroups, total);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  UNROLL
  for (int i = 0; i < WIDTH; ++i) accumulators[i] = Memory::load(partials, (mine + i) * entries + simdgroups);
}

template <typename Config, typename Op, typename Args>
inline void reduce_strided(thread const Args& args, Place place, threadgroup uint* memory) {
  StridedRows<Config, Op, Args> rows(args, place, memory);
  typename Op::Accumulator accumulators[Config::WIDTH];
  rows.accumulate(accumulators);
  merge_lines(accumulators, place, partials_in<Config, Op>(memory));
  UNROLL
  for (int i = 0; i < Config::WIDTH; ++i) {
    rows.ops[i].finish(args, rows.row + i, accumulators[i], rows.exists && place.line() == 0);
  }
  rows.write(args.out);
}

// Runs an op that reduces nothing.
template <typename Config, typename Op, typename Args>
inline void map_strided(thread const Args& args, Place place, threadgroup uint* memory) {
  StridedRows<Config, Op, Args>(args, place, memory).write(args.out);
}

}  // namespace ops
