// Brings the blocks of a tile into threadgroup memory, one after another:
//
//   for (pipeline.begin(...); pipeline.wait(); pipeline.advance()) { ... pipeline.prefetch(); ... }
//
// A block is a tile of keys and one of values or, if BY_KEYS, of queries, cotangents and their
// statistics. With two STAGES the next block loads while this one is in use.
#pragma once

#include "blocks.h"

namespace ops {

// The backward pass has four floats for each query row. See statistics.h.
enum { STATISTICS = 4 };

template <typename C, typename Args>
struct Pipeline {
  typedef typename Tiles<C>::KeySized KeySized;
  typedef typename Tiles<C>::ValueSized ValueSized;
  enum { STAGE_WORDS = KeySized::WORDS + ValueSized::WORDS };
  enum { WORDS = C::STAGES * (STAGE_WORDS + (C::BY_KEYS ? STATISTICS * C::BLOCK : 0)) };

  thread const Args& args;
  Problem<C> problem;
  Place place;
  threadgroup uint* memory;
  Blocks<C> blocks;
  Block block, next;
  int stage;

  inline KeySized key_sized(int of) const thread { return {memory + of * STAGE_WORDS}; }
  inline ValueSized value_sized(int of) const thread { return {memory + of * STAGE_WORDS + KeySized::WORDS}; }
  inline threadgroup uint* statistics(int of) const thread {
    return memory + C::STAGES * STAGE_WORDS + of * STATISTICS * C::BLOCK;
  }

  inline void begin(Span candidates) thread {
    blocks.begin(candidates);
    block = blocks.from(blocks.span.begin, args, problem, place);
    stage = 0;
    start_load(block, stage);
  }

  // Waits for the block, and says whether there is one.
  inline bool wait() thread {
    next = blocks.from(block.index + 1, args, problem, place);
    wait_for_tiles();
    return block.index < blocks.span.end;
  }

  // Every thread is past the barrier in wait(), so none still reads the other stage.
  inline void prefetch() const thread {
    if (C::STAGES == 2) start_load(next, stage ^ 1);
  }

  inline void advance() thread {
    block = next;
    if (C::STAGES == 2) {
      stage ^= 1;
    } else {
      threadgroup_barrier(mem_flags::mem_threadgroup);
      start_load(block, stage);
    }
  }

  template <bool BY_KEYS>
  struct Side {};

  inline void start_load(Block which, int into) const thread {
    if (which.index < blocks.span.end) start_load(Side<bool(C::BY_KEYS)>(), which.index * C::BLOCK, into);
  }

  inline void start_load(Side<false>, int first, int into) const thread {
    const KeySized k = key_sized(into);
    const ValueSized v = value_sized(into);
    k.start_load(key_input<C::KEY_SIZE>(problem, args.k, args.k_strides), first, place);
    v.start_load(key_input<C::VALUE_SIZE>(problem, args.v, args.v_strides), first, place);
  }

  inline void start_load(Side<true>, int first, int into) const thread {
    const KeySized q = key_sized(into);
    const ValueSized cotangent = value_sized(into);
    q.start_load(query_input<C::KEY_SIZE>(problem, args.q, args.q_strides), first, place);
    cotangent.start_load(query_input<C::VALUE_SIZE>(problem, args.cotangent, args.cotangent_strides), first, place);
    static_assert(int(C::BLOCK) <= int(C::THREADS) || !C::BY_KEYS, "a thread copies the statistics of one row");
    if (place.index() < C::BLOCK) {
      Pack<float, STATISTICS> scratch[1];
      const auto from = query_output<STATISTICS>(problem, args.statistics);
      start_copies(scratch, statistics(into) + STATISTICS * place.index(), 0, from.row(first + place.index()), 0, 1);
    }
  }
};

}  // namespace ops
