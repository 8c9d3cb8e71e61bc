// Loaders put the block that starts at column `first` into threadgroup memory.
//
// One that goes THROUGH_REGISTERS reads device memory in fetch(), well before write() needs the
// values. These two only start copies, in write().
#pragma once

#include "problem.h"

namespace ops {

// The backward pass has four floats for each query row. See statistics.h.
enum { STATISTICS = 4 };

// A block in threadgroup memory: keys and values or, if BY_KEYS, queries, cotangents and statistics.
template <typename C>
struct Stage {
  typename Tiles<C>::KeySized key_sized;
  typename Tiles<C>::ValueSized value_sized;
  threadgroup uint* statistics;
};

template <typename C>
struct KeyLoader {
  enum { THROUGH_REGISTERS = false };

  template <typename Args>
  inline void fetch(thread const Args&, Problem<C>, int, Place) thread {}

  template <typename Args>
  inline void write(Stage<C> to, thread const Args& args, Problem<C> problem, int first, Place place) const thread {
    to.key_sized.start_load(key_input<C::KEY_SIZE>(problem, args.k, args.k_strides), first, place);
    to.value_sized.start_load(key_input<C::VALUE_SIZE>(problem, args.v, args.v_strides), first, place);
  }
};

template <typename C>
struct QueryLoader {
  enum { THROUGH_REGISTERS = false };
  static_assert(int(C::BLOCK) <= int(C::THREADS), "a thread copies the statistics of one row");

  template <typename Args>
  inline void fetch(thread const Args&, Problem<C>, int, Place) thread {}

  template <typename Args>
  inline void write(Stage<C> to, thread const Args& args, Problem<C> problem, int first, Place place) const thread {
    to.key_sized.start_load(query_input<C::KEY_SIZE>(problem, args.q, args.q_strides), first, place);
    to.value_sized.start_load(query_input<C::VALUE_SIZE>(problem, args.cotangent, args.cotangent_strides), first, place);
    if (place.index() < C::BLOCK) {
      Pack<float, STATISTICS> scratch[1];
      const auto from = query_output<STATISTICS>(problem, args.statistics);
      start_copies(scratch, to.statistics + STATISTICS * place.index(), 0, from.row(first + place.index()), 0, 1);
    }
  }
};

}  // namespace ops
