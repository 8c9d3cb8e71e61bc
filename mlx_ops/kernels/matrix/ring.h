// Brings a series of items into threadgroup memory, several ahead of the products that read them. Unlike
// the blocks of pipeline.h, the items may be of different kinds.
//
//   ring.begin();
//   for (each item) {
//     multiply_add(c, tiles in ring.wait() ...);
//     ring.advance(c);
//   }
//   finish_products(c);
//
// Items::load_next(memory) starts to load the next item, if there is one, into WORDS of memory.
#pragma once

#include "dequantize.h"

namespace ops {

template <int STAGES, int STAGE_WORDS, typename Items>
struct Ring {
  // With enough stages, the product of one item may still run while the next one starts.
  enum { LAG = STAGES > 3, AHEAD = STAGES - 1 - int(LAG), WORDS = STAGES * STAGE_WORDS };
  Items items;
  threadgroup uint* memory;
  int stage;

  inline void begin() thread {
    NO_UNROLL
    for (int ahead = 0; ahead < AHEAD; ++ahead) items.load_next(memory + ahead * STAGE_WORDS), commit_copies();
    stage = 0;
  }

  // The memory of the next item, once that has arrived.
  inline threadgroup uint* wait() thread {
    if (AHEAD == 0) threadgroup_barrier(mem_flags::mem_threadgroup), items.load_next(memory), commit_copies();
    wait_for_batches<(AHEAD > 0 ? AHEAD - 1 : 0)>();
    return memory + stage * STAGE_WORDS;
  }

  template <typename Result>
  inline void advance(thread Result& c) thread {
    if (AHEAD > 0)
      items.load_next(memory + (stage + AHEAD - (stage + AHEAD < STAGES ? 0 : STAGES)) * STAGE_WORDS), commit_copies();
    stage = stage + 1 < STAGES ? stage + 1 : 0;
    if (LAG) finish_earlier_products();
    else finish_products(c);
  }
};

// Starts to load the part of a plain or a quantized matrix that begins at this row and column.
template <typename Tile, typename Matrix>
inline void load_tile(Tile tile, Matrix from, int row, int column, Place place) {
  tile.start_load(from, row, column, place);
}

template <typename Tile, int BITS, int GROUP_SIZE, int MODE, typename Codes, typename Scales, typename Biases>
inline void load_tile(Tile tile, QuantizedMatrix<BITS, GROUP_SIZE, MODE, Codes, Scales, Biases> from, int row,
                      int column, Place place) {
  auto loader = dequantizing_loader(StagedTiles<Tile, 1>{tile.memory}, from, Walk{row, column, 0, 0});
  loader.fetch(0, place), loader.write(0, 0, place);
}

}  // namespace ops
