// Brings the blocks of a tile into threadgroup memory, one after another:
//
//   for (pipeline.begin(...); pipeline.wait(); pipeline.advance()) { ... pipeline.prefetch(); ... }
//
// With two STAGES the next block loads while this one is in use. C::Loader is one of loaders.h,
// or that of quantized.h.
#pragma once

#include "blocks.h"
#include "loaders.h"

namespace ops {

template <typename C, typename Args>
struct Pipeline {
  typedef typename C::Loader Loader;
  enum { TILE_WORDS = Tiles<C>::KeySized::WORDS + Tiles<C>::ValueSized::WORDS };
  enum { WORDS = C::STAGES * (TILE_WORDS + (C::BY_KEYS ? STATISTICS * C::BLOCK : 0)) };
  enum { WRITES_AHEAD = C::STAGES == 2 && !Loader::THROUGH_REGISTERS };

  // Half the simdgroups dequantize before their products and half after, so that the matrix units
  // have work meanwhile. The first half fetch two blocks ahead, and wider codes would spill there.
  enum { STAGGERED = C::STAGES == 2 && Loader::THROUGH_REGISTERS && C::BITS <= 4 };
  static_assert(!STAGGERED || !C::SEGMENTS, "the block after the next must be known");

  thread const Args& args;
  Problem<C> problem;
  Place place;
  threadgroup uint* memory;
  Loader loader;
  Blocks<C> blocks;
  Block block, next;
  int current;  // the stage that holds `block`

  inline Stage<C> stage(int which) const thread {
    threadgroup uint* tiles = memory + which * TILE_WORDS;
    return {{tiles}, {tiles + Tiles<C>::KeySized::WORDS}, memory + C::STAGES * TILE_WORDS + which * STATISTICS * C::BLOCK};
  }

  inline Stage<C> stage() const thread { return stage(current); }

  // Four simdgroups stay together, since on Hopper they make each product as one.
  inline bool writes_first() const thread { return STAGGERED && (place.simdgroup & 4) != 0; }

  inline void begin(Span candidates) thread {
    blocks.begin(candidates);
    block = blocks.from(candidates.begin, args, problem, place);
    current = 0;
    fetch(block);
    write(block, current);
    if (writes_first()) fetch({block.index + 1, false});
  }

  // Waits for the block, and says whether there is one.
  inline bool wait() thread {
    next = blocks.from(block.index + 1, args, problem, place);
    wait_for_tiles();
    if (writes_first()) write(next, current ^ 1);
    return block.index < blocks.span.end;
  }

  // Every thread is past the barrier in wait(), so none still reads the other stage.
  inline void prefetch() thread {
    fetch({next.index + int(writes_first()), next.mixed});
    if (WRITES_AHEAD) write(next, current ^ 1);
  }

  inline void advance() thread {
    block = next;
    if (C::STAGES == 2) current ^= 1;
    else threadgroup_barrier(mem_flags::mem_threadgroup);
    if (!WRITES_AHEAD && !writes_first()) write(block, current);
  }

  inline void fetch(Block which) thread {
    if (which.index < blocks.span.end) loader.fetch(args, problem, which.index * C::BLOCK, place);
  }

  inline void write(Block which, int into) const thread {
    if (which.index < blocks.span.end) loader.write(stage(into), args, problem, which.index * C::BLOCK, place);
  }
};

}  // namespace ops
