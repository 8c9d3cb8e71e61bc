// Brings blocks into threadgroup memory one after another, while the products of earlier ones run:
//
//   for (pipeline.begin(); pipeline.wait(); pipeline.advance()) {
//     multiply_add(c, a.at(pipeline.stage), b.at(pipeline.stage), place);
//     pipeline.prefetch();
//     finish_products(c);
//   }
//
// With two STAGES the next block loads while this one is in use. With one, it loads in advance().
// Every thread of the threadgroup must visit the same number of blocks.
#pragma once

#include "../common/arguments.h"

namespace ops {

struct Span {
  int begin, end;
};

// The blocks of a span, in order. A kernel that skips some brings a struct of its own like this one.
struct EveryBlock {
  struct Block {
    int index;
  };
  Span span;

  // The first block to visit from `index` on. If there is none, its index is at least span.end.
  inline Block from(int index) const thread { return {index}; }
};

template <int STAGES, typename Loader, typename Blocks>
struct Pipeline {
  typedef typename Blocks::Block Block;
  enum { WRITES_AHEAD = STAGES == 2 && !Loader::THROUGH_REGISTERS };

  // When staggered, half the simdgroups write the next block before their products and half after, so
  // that the matrix units have work meanwhile. The first half fetch two blocks ahead, so no block
  // may be skipped.
  enum { STAGGERED = STAGES == 2 && Loader::STAGGERED };

  Loader loader;
  Blocks blocks;
  Place place;
  Block block, next;
  int stage;          // the one that holds `block`
  bool writes_first;  // whether this simdgroup writes the next block before its products

  inline void begin() thread {
    // Simdgroups are split in fours, since wgmma needs four of them to make each product together.
    writes_first = STAGGERED && (same_in_all_lanes(place.simdgroup) & 4) != 0;
    block = blocks.from(blocks.span.begin);
    stage = 0;
    fetch(block.index);
    write(block.index, stage);
    if (writes_first) fetch(block.index + 1);
  }

  // Waits for the block, and says whether there is one.
  inline bool wait() thread {
    next = blocks.from(block.index + 1);
    wait_for_tiles();
    // Without this hint, addresses of the stage take registers that such a loader needs.
    if (Loader::THROUGH_REGISTERS) stage = same_in_all_lanes(stage);
    if (writes_first) write(next.index, stage ^ 1);
    return block.index < blocks.span.end;
  }

  // Every thread is past the barrier in wait(), so none still reads the other stage.
  inline void prefetch() thread {
    fetch(next.index + int(writes_first));
    if (WRITES_AHEAD) write(next.index, stage ^ 1);
  }

  inline void advance() thread {
    block = next;
    if (STAGES == 2) stage ^= 1;
    else threadgroup_barrier(mem_flags::mem_threadgroup);
    if (!WRITES_AHEAD && !writes_first) write(block.index, stage);
  }

  inline void fetch(int index) thread {
    if (index < blocks.span.end) loader.fetch(index, place);
  }

  inline void write(int index, int into) const thread {
    if (index < blocks.span.end) loader.write(index, into, place);
  }
};

template <int STAGES, typename Loader, typename Blocks>
inline Pipeline<STAGES, Loader, Blocks> make_pipeline(Loader loader, Blocks blocks, Place place) {
  return {loader, blocks, place};
}

}  // namespace ops
