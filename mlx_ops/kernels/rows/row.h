// The row engine: how one thread reads, accumulates and writes its part of a row.
//
// A row op brings three small structs.
//   Its first step, Config::Scoring, turns an element of x into a Score (common/scores.h).
//   Its Accumulator is a struct of floats that starts empty, with
//     raise(scores)   to prepare for a tile of scores, as by lifting a running max;
//     add(score)      to take in one of them;
//     merge(lanes)    to combine those of several lanes, by lanes.max() and lanes.sum().
//   The Op itself holds what it needs to know of one row, and is the last step:
//     begin(args, row)                        reads that, and returns false to leave x unread;
//     finish(args, row, accumulator, writes)  takes the whole row's accumulator. One thread
//                                             `writes` any outputs that have a value for each row;
//     result(score, column)                   gives an element of `out`.
// An op without an `out` needs no result(), and one that reduces nothing needs no Accumulator or
// finish(). The other files of this folder decide which threads share a row.
//
// If one tile for each thread covers the row, the row is read once. Otherwise (Config::LOOPED) the
// tiles are accumulated last to first, and all but the first are read again for the write, unless
// they were kept: the first REGISTER_TILES (0 or 1) wait in registers and the next CACHED_TILES in
// threadgroup memory.
//
// On CUDA a threadgroup also prefetches for one that has yet to start. The distance matters: lines that arrive much
// too early leave the L2 cache before they are used, and are read from memory twice.
//
// Packs are aligned in the output. The few edge elements before and after them go one by one.
#pragma once

#include "../common/scores.h"
#include "input_tiles.h"

namespace ops {

// The number of rows of `x`, and their length. A row is its last Config::ROW_AXES axes.
template <typename Config>
struct RowShape {
  typename Config::Offset rows;
  typename Config::Column columns;

  inline RowShape(Shape shape) thread : rows(shape.leading<typename Config::Offset>(Config::ROW_AXES)), columns(1) {
    UNROLL
    for (int axis = 0; axis < Config::ROW_AXES; ++axis) columns *= shape.sizes[shape.rank - 1 - axis];
  }
};

// Where one row of a mask lies. A mask has the rank of x and broadcasts to it. If a row spans
// several axes, the mask is dense in them.
struct MaskRow {
  int64_t start, stride;
};

template <typename Config, typename Offset>
inline MaskRow mask_row(Shape mask, constant const int64_t* strides, Shape x, Offset row) {
  MaskRow found = {0, Config::ROW_AXES > 1 ? 1 : mask.sizes[x.rank - 1] > 1 ? strides[x.rank - 1] : 0};
  NO_UNROLL
  for (int d = x.rank - 1 - Config::ROW_AXES; d >= 0 && row > 0; --d) {
    const Offset above = quotient(row, Offset(x.sizes[d]));
    if (mask.sizes[d] > 1) found.start += (row - above * x.sizes[d]) * strides[d];
    row = above;
  }
  return found;
}

template <typename Config, typename Offset>
inline MaskRow mask_row(Absent, Absent, Shape, Offset) {
  return MaskRow();
}

template <typename Config, typename Args>
struct Row {
  typedef typename Config::Offset Offset;
  typedef typename Config::Column Column;
  enum { WIDTH = Config::WIDTH, PACKS = Config::PACKS, IN_REGISTERS = Config::REGISTER_TILES };

  struct Loaded {
    InputTiles<Config> inputs;
    Tile<typename Config::Mask, WIDTH, PACKS> mask;
  };

  Args args;
  typename Config::Scoring scoring;
  Offset start;  // of the row in x, y and out
  MaskRow mask;
  Column columns;
  Column visible;     // Columns from here on are hidden, and are not read.
  Column begin, end;  // The packs cover these columns.
  Column threads;     // that share the row
  threadgroup uint* cache;
  int pitch, cached_tiles;
  Score scores[PACKS * WIDTH];  // of the tile that was read last

  inline Row(thread const Args& given, Offset row, Column length, Column sharing) thread : args(given),
                                                                                           start(row* length),
                                                                                           columns(length),
                                                                                           visible(length),
                                                                                           threads(sharing),
                                                                                           cached_tiles(0) {
    scoring.begin(args, row);
    mask = mask_row<Config>(args.mask_shape, args.mask_strides, args.x_shape, row);
    begin = minimum(Column(-start & (WIDTH - 1)), columns);
    end = begin + ((columns - begin) & -WIDTH);
    if (Config::CAUSAL) {
      const int queries = args.x_shape.sizes[args.x_shape.rank - 2];
      visible -= minimum(columns, Column(queries - 1 - (row - quotient(row, Offset(queries)) * queries)));
    }
  }

  inline void use_cache(threadgroup uint* memory, Place place) thread {
    cache = memory + 4 * place.index(), pitch = 4 * place.width, cached_tiles = Config::CACHED_TILES;
  }

  // The columns between one thread's packs.
  inline Column step() const thread { return threads * WIDTH; }

  // How many columns from `column` on lie in packs that hold something visible.
  inline Column readable(Column column) const thread { return minimum(end, visible) - column; }

  inline bool is_cached(int tile) const thread {
    return Config::CACHED_TILES > 0 && tile >= IN_REGISTERS && tile < IN_REGISTERS + cached_tiles;
  }

  inline Column edge_count() const thread { return columns - (end - begin); }
  inline Column edge_column(Column i) const thread { return i < begin ? i : i - begin + end; }

  inline Score score_at(Column column) const thread {
    if (column >= visible) return Config::Scoring::hidden();
    const Score score = scoring.score(float(args.x[start + column]), to_float(args.y[start + column]));
    return masked(score, args.mask[mask.start + column * mask.stride]);
  }

  // Starts to copy the cached tiles, in the order in which they are accumulated, as one batch each.
  inline void start_caching(Column first) const thread {
    InputTiles<Config> scratch;
    NO_UNROLL
    for (int tile = cached_tiles - 1; tile >= 0; --tile, commit_copies()) {
      const Column column = first + (IN_REGISTERS + tile) * step() * PACKS;
      if (readable(column) > 0)
        scratch.start_caching(cache, pitch, tile, args, start + column, step(), readable(column));
    }
  }

  // Loads the thread's tile number `tile`, which starts at `column`.
  inline void load(int tile, Column column, thread Loaded& loaded) const thread {
    const Column limit = readable(column);
    if (limit <= 0) return;
    if (is_cached(tile)) loaded.inputs.load_cached(cache, pitch, tile - IN_REGISTERS, step(), limit);
    else loaded.inputs.load(args, start + column, step(), limit);
    loaded.mask.load(args.mask + (mask.start + column * mask.stride), mask.stride, step(), limit);
  }

  template <bool FAST>
  inline void score_tile_as(Column column, thread const Loaded& loaded) thread {
    UNROLL
    for (int p = 0; p < PACKS; ++p) {
      const Column at = column + p * step();
      if (readable(at) <= 0) {
        UNROLL
        for (int i = 0; i < WIDTH; ++i) scores[p * WIDTH + i] = Config::Scoring::hidden();
        continue;
      }
      UNROLL
      for (int i = 0; i < WIDTH; ++i) {
        const Score score = scoring.score(FAST, float(loaded.inputs.x.at(p, i)), to_float(loaded.inputs.y.at(p, i)));
        scores[p * WIDTH + i] = masked(masked(score, loaded.mask.at(p, i)), !Config::CAUSAL || i < visible - at);
      }
    }
  }

  // The form of the cap is chosen once for the tile, not for each element.
  inline void score_tile(Column column, thread const Loaded& loaded) thread {
    if (scoring.may_be_fast()) score_tile_as<true>(column, loaded);
    else score_tile_as<false>(column, loaded);
  }

  inline void read_tile(int tile, Column column) thread {
    Loaded loaded;
    load(tile, column, loaded);
    score_tile(column, loaded);
  }

  inline void read_first_tile(Column index) thread { read_tile(0, begin + index * WIDTH); }

  template <typename Accumulator>
  inline void add_tile(Column column, thread Accumulator& accumulator) const thread {
    accumulator.raise(scores);
    UNROLL
    for (int p = 0; p < PACKS; ++p) {
      if (readable(column + p * step()) > 0) {
        UNROLL
        for (int i = 0; i < WIDTH; ++i) accumulator.add(scores[p * WIDTH + i]);
      }
    }
  }

  template <typename Accumulator>
  inline void add_edges(Column index, thread Accumulator& accumulator) const thread {
    NO_UNROLL
    for (Column i = index; i < edge_count(); i += threads) {
      if (edge_column(i) >= visible) continue;
      const Score score[1] = {score_at(edge_column(i))};
      accumulator.raise(score);
      accumulator.add(score[0]);
    }
  }

  // Accumulates the part of the row that belongs to thread number `index`, and leaves its first
  // tile in `scores`. The edges are read while other loads are in flight.
  template <typename Accumulator>
  inline Accumulator accumulate(Column index) thread {
    const Column first = begin + index * WIDTH, stride = step() * PACKS;
    Accumulator accumulator;
    Loaded kept;
    if (IN_REGISTERS > 0) load(0, first, kept);
    if (Config::CACHED_TILES > 0) {
      start_caching(first);
      add_edges(index, accumulator);
    }
    const int last = Config::LOOPED && readable(first) > 0 ? int(quotient(readable(first) - 1, stride)) : 0;
    NO_UNROLL
    for (int tile = last; tile >= IN_REGISTERS; --tile) {
      const Column column = first + tile * stride;
      Loaded loaded;
      if (is_cached(tile)) wait_for_copies(tile - IN_REGISTERS);
      load(tile, column, loaded);
      if (Config::CACHED_TILES == 0 && tile == 0) add_edges(index, accumulator);
      score_tile(column, loaded);
      add_tile(column, accumulator);
      if (!Config::LOOPED) break;
    }
    if (IN_REGISTERS > 0) {
      score_tile(first, kept);
      add_tile(first, accumulator);
    }
    return accumulator;
  }

  // Writes the same part of the row to `out`. Its first tile must be in `scores`.
  template <typename T, typename Op>
  inline void write(device T* out, thread const Op& op, Column index) thread {
    Column column = begin + index * WIDTH;
    NO_UNROLL
    for (int tile = 1;; ++tile) {
      UNROLL
      for (int p = 0; p < PACKS; ++p) {
        const Column at = column + p * step();
        if (at < end) {
          float values[WIDTH];
          UNROLL
          for (int i = 0; i < WIDTH; ++i) values[i] = op.result(scores[p * WIDTH + i], at + i);
          store(out + start + at, values);
        }
      }
      column += step() * PACKS;
      if (!Config::LOOPED || column >= end) break;
      read_tile(tile, column);
    }
    NO_UNROLL
    for (Column i = index; i < edge_count(); i += threads) {
      store_one(out + start + edge_column(i), op.result(score_at(edge_column(i)), edge_column(i)));
    }
  }

  template <typename Op>
  inline void write(Absent, thread const Op&, Column) thread {}
};

// One thread prefetches what a later threadgroup will read, so that memory stays busy while this
// one computes. Data that is prefetched much too early is evicted from L2, and so is read twice.
template <typename Config, typename Args, typename Offset>
inline void prefetch_ahead(thread const Args& args, Place place, Offset from, Offset count, Offset size) {
  from += Config::PREFETCH_DISTANCE;
  if (Config::PREFETCH_DISTANCE == 0 || place.index() != place.width - 1 || from + count > size) return;
  prefetch(args.x + from, int(count));
  prefetch(args.y + from, int(count));
}

// Threadgroup memory holds Config::PARTIAL_WORDS for merging, and then the cache of tiles.
template <typename Config, typename Op>
inline threadgroup float* partials_in(threadgroup uint* memory) {
  static_assert(sizeof(typename Op::Accumulator) == 4 * Config::ACCUMULATOR_FLOATS, "RowOp.floats is wrong");
  return reinterpret_cast<threadgroup float*>(memory);
}

}  // namespace ops
