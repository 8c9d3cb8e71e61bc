// The threadgroup memory of the attention kernels, and the loaders that fill it.
#pragma once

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

  inline threadgroup uint* statistics(int stage) const thread { return value_sized.end() + stage * STATISTICS * C::BLOCK; }
};

// The stages follow the resident tiles.
template <typename C, int RESIDENT_WORDS>
inline Stages<C> stages_in(threadgroup uint* memory) {
  static_assert(RESIDENT_WORDS + Stages<C>::WORDS == C::MEMORY_WORDS, "memory_words() in Python disagrees");
  return {{memory + RESIDENT_WORDS}, {memory + RESIDENT_WORDS + Stages<C>::KeySized::WORDS}};
}

// This form is for keys without scales. quantized.h has the other.
template <typename C, typename Args>
inline auto key_loader(Stages<C> stages, thread const Args& args, Problem<C> p, Absent) {
  const Walk walk = down_the_rows(C::BLOCK);
  return both(copy_loader(stages.key_sized, key_input<C::KEY_SIZE>(p, args.k, args.k_strides), walk),
              copy_loader(stages.value_sized, key_input<C::VALUE_SIZE>(p, args.v, args.v_strides), walk));
}

template <typename C, typename Matrix>
struct StatisticsLoader {
  enum { THROUGH_REGISTERS = false };
  static_assert(int(C::BLOCK) <= int(C::THREADS), "a thread copies the statistics of one row");
  Stages<C> stages;
  Matrix statistics;

  inline void fetch(int, Place) thread {}

  inline void write(int block, int stage, Place place) const thread {
    if (place.index() >= C::BLOCK) return;
    Pack<float, STATISTICS> scratch[1];
    const auto row = statistics.row(block * C::BLOCK + place.index());
    start_copies(scratch, stages.statistics(stage) + STATISTICS * place.index(), 0, row, 0, 1);
  }
};

template <typename C, typename Matrix>
inline StatisticsLoader<C, Matrix> statistics_loader(Stages<C> stages, Matrix statistics) { return {stages, statistics}; }

template <typename C, typename Args>
inline auto query_loader(Stages<C> stages, thread const Args& args, Problem<C> p) {
  const Walk walk = down_the_rows(C::BLOCK);
  const auto queries = copy_loader(stages.key_sized, query_input<C::KEY_SIZE>(p, args.q, args.q_strides), walk);
  const auto cotangents = copy_loader(stages.value_sized, query_input<C::VALUE_SIZE>(p, args.cotangent, args.cotangent_strides), walk);
  return both(both(queries, cotangents), statistics_loader(stages, query_output<STATISTICS>(p, args.statistics)));
}

}  // namespace ops
