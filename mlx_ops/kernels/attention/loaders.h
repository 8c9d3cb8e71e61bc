// The threadgroup memory of the attention kernels, the loaders that fill it, and the stores that pass through it.
#pragma once

#include "../matrix/store.h"
#include "problem.h"

namespace ops {

// The backward pass has four floats for each query row. See statistics.h.
enum { STATISTICS = 4 };

// Tiles of queries and keys have KEY_COLUMNS, which is KEY_SIZE padded with zeros. Those of values
// and cotangents have VALUE_COLUMNS.
template <typename C>
struct Tiles {
  typedef ResidentTile<typename C::T, C::ROWS, C::KEY_COLUMNS, C::THREADS> ResidentKeySized;
  typedef ResidentTile<typename C::T, C::ROWS, C::VALUE_COLUMNS, C::THREADS> ResidentValueSized;
  typedef SharedTile<typename C::T, C::BLOCK, C::KEY_COLUMNS, C::THREADS> KeySized;
  typedef SharedTile<typename C::T, C::BLOCK, C::VALUE_COLUMNS, C::THREADS> ValueSized;
};

// The pipeline's blocks: keys and values or, if BY_KEYS, queries, cotangents and statistics.
template <typename C>
struct Stages {
  typedef StagedTiles<typename Tiles<C>::KeySized, C::STAGES> KeySized;
  typedef StagedTiles<typename Tiles<C>::ValueSized, C::STAGES> ValueSized;
  enum { WORDS = KeySized::WORDS + ValueSized::WORDS + (C::BY_KEYS ? C::STAGES * STATISTICS * C::BLOCK : 0) };
  KeySized key_sized;
  ValueSized value_sized;

  inline threadgroup uint* statistics(int stage) const thread {
    return value_sized.end() + stage * STATISTICS * C::BLOCK;
  }
};

// The stages follow the resident tiles.
template <typename C, int RESIDENT_WORDS>
inline Stages<C> stages_in(threadgroup uint* memory) {
  static_assert(RESIDENT_WORDS + Stages<C>::WORDS == C::MEMORY_WORDS, "memory_words() in Python disagrees");
  return {{memory + RESIDENT_WORDS}, {memory + RESIDENT_WORDS + Stages<C>::KeySized::WORDS}};
}

// Stores a tile's result, once no thread reads a block any more. If it fits, it passes through
// threadgroup memory, so that whole rows are written at a time.
template <typename C, int N, typename Matrix>
inline void store_result(thread const Accumulator<N>& result, Matrix to, int first_row, threadgroup uint*,
                         Place place) {
  store_fragments(result, to, first_row, place);
}

template <typename C, int N, int GROUP, int WIDTH>
inline void store_result(thread const Accumulator<N>& result, DeviceMatrix<device typename C::T*, GROUP, WIDTH> to,
                         int first_row, threadgroup uint* memory, Place place) {
  typedef SharedTile<typename C::T, C::ROWS, N, C::THREADS> Tile;
  if (C::SPLIT || int(Tile::WORDS) > int(C::MEMORY_WORDS)) return store_fragments(result, to, first_row, place);
  const Tile tile = {memory};
  UNROLL
  for (int i = 0; i < N / 8; ++i) {
    UNROLL
    for (int r = 0; r < LANE_ROWS; ++r)
      tile.store_pair(lane_row(place) + 8 * r, lane_column(place) + 8 * i, result.at[i][r]);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  store_tile(tile, to, first_row, 0, place);
}

// This form is for keys without scales. quantized.h has the other.
template <typename C, typename Args>
inline auto key_loader(Stages<C> stages, thread const Args& args, Problem<C> p, Absent, Place place) {
  return both_columns(column_loader(stages.key_sized, key_input<C::KEY_SIZE>(p, args.k, args.k_strides), place),
                      column_loader(stages.value_sized, key_input<C::VALUE_SIZE>(p, args.v, args.v_strides), place));
}

// In threadgroup memory each statistic has a line of its own, so that one load takes it for two query
// rows. The lines are rotated, so that those of one row fall into different banks.
template <typename C>
inline uint place_of_statistic(uint which, uint row) {
  return which * C::BLOCK + (row + 8 * which) % C::BLOCK;
}

// A thread copies one statistic of a row at a time.
template <typename C, typename Pointer>
struct StatisticsLoader {
  enum {
    THROUGH_REGISTERS = false,
    STEP = C::THREADS / STATISTICS,
    EVEN = C::BLOCK % C::GROUP == 0 && STEP % C::GROUP == 0
  };
  Stages<C> stages;
  DeviceMatrix<Pointer, C::GROUP, STATISTICS> statistics;

  inline void fetch(int, Place) thread {}

  inline void write(int block, int stage, Place place) const thread {
    const uint which = uint(place.index()) % STATISTICS, row = uint(place.index()) / STATISTICS;
    const Pointer first = statistics.row(row) + which;
    UNROLL
    for (int pass = 0; pass < C::BLOCK; pass += STEP) {
      if (pass + STEP > C::BLOCK && pass + row >= C::BLOCK) continue;
      const int own = block * C::BLOCK + pass + row;
      const Pointer from =
          EVEN ? advanced(first, block * (C::BLOCK / C::GROUP) + pass / C::GROUP, uint(statistics.outer_stride))
               : statistics.row(own) + which;
      start_float_copy(stages.statistics(stage) + place_of_statistic<C>(which, pass + row), from,
                       own < statistics.rows);
    }
  }
};

template <typename C, typename Pointer>
inline StatisticsLoader<C, Pointer> statistics_loader(Stages<C> stages,
                                                      DeviceMatrix<Pointer, C::GROUP, STATISTICS> statistics) {
  return {stages, statistics};
}

template <typename C, typename Args>
inline auto query_loader(Stages<C> stages, thread const Args& args, Problem<C> p, Place place) {
  const auto queries = column_loader(stages.key_sized, query_input<C::KEY_SIZE>(p, args.q, args.q_strides), place);
  const auto cotangents =
      column_loader(stages.value_sized, query_input<C::VALUE_SIZE>(p, args.cotangent, args.cotangent_strides), place);
  return both(both_columns(queries, cotangents),
              statistics_loader(stages, query_output<STATISTICS>(p, args.statistics)));
}

}  // namespace ops
