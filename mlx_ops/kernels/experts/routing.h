// A slot is one token's choice of one expert. These kernels sort the slots into rows, with those of
// each expert together, and sum the rows' results for each token.
#pragma once

#include "../common/tile.h"

namespace ops {

// The experts of a thread's next N slots. One that does not exist counts as the last, and past the
// last slot the number is larger than any expert's.
template <int N, typename Args>
inline void read_choices(thread uint (&choices)[N], thread const Args& args, int first, int step) {
  UNROLL
  for (int i = 0; i < N; ++i) {
    const int slot = first + i * step;
    choices[i] = slot < args.count ? minimum(uint(args.indices[slot]), uint(args.groups - 1)) : 0xffffffffu;
  }
}

// A counting sort, with a threadgroup for each expert. No two threads touch one element, so the order
// is always the same. It gives each row's slot, token and expert, each slot's row, and each expert's
// first row.
template <int THREADS, typename Args>
inline void sort_slots(thread const Args& args, Place place, threadgroup uint* memory) {
  enum { BATCH = 16 };
  const uint expert = place.group();
  uint choices[BATCH], earlier = 0, own = 0;
  for (int first = place.index(); first < args.count; first += BATCH * THREADS) {
    read_choices(choices, args, first, THREADS);
    UNROLL
    for (int i = 0; i < BATCH; ++i) earlier += uint(choices[i] < expert), own += uint(choices[i] == expert);
  }
  memory[place.index()] = earlier, memory[THREADS + place.index()] = own;
  threadgroup_barrier(mem_flags::mem_threadgroup);

  int row = 0;
  for (int t = 0; t < THREADS; ++t) row += memory[t] + (t < place.index() ? memory[THREADS + t] : 0);
  if (place.index() == 0) args.offsets[expert] = row;
  if (place.index() == 0 && expert == 0) args.offsets[args.groups] = int(args.count);
  for (int first = place.index(); own > 0; first += BATCH * THREADS) {
    read_choices(choices, args, first, THREADS);
    UNROLL
    for (int i = 0; i < BATCH; ++i) {
      if (choices[i] != expert) continue;
      const int slot = first + i * THREADS;
      args.slots[row] = slot, args.tokens[row] = quotient(slot, int(args.choices)), args.experts[row] = expert;
      args.rows[slot] = row++, --own;
    }
  }
}

// out[token] is the sum of x[rows[token * choices + j]] over j. A thread takes WIDTH columns of a token.
template <typename T, int WIDTH, typename Args>
inline void sum_slots(thread const Args& args, Place place) {
  enum { BATCH = 4 };
  const int token = place.split_group(), column = (place.x * place.width + place.index()) * WIDTH;
  if (token >= args.tokens || column >= args.columns) return;
  const auto rows = args.rows + token * args.choices;
  const auto out = args.out + (token * args.columns + column);
  if (args.columns % WIDTH != 0) {
    for (int i = 0; i < WIDTH && column + i < args.columns; ++i) {
      float sum = 0.0f;
      for (int j = 0; j < args.choices; ++j) sum += float(args.x[rows[j] * args.columns + column + i]);
      store_one(out + i, sum);
    }
    return;
  }
  float sums[WIDTH] = {};
  for (int first = 0; first < args.choices; first += BATCH) {
    Tile<T, WIDTH, 1> tiles[BATCH];
    UNROLL
    for (int j = 0; j < BATCH; ++j) {
      tiles[j].load(args.x + (rows[minimum(first + j, int(args.choices) - 1)] * args.columns + column), 0, 1);
    }
    UNROLL
    for (int j = 0; j < BATCH; ++j) {
      UNROLL
      for (int i = 0; i < WIDTH; ++i) sums[i] += first + j < args.choices ? float(tiles[j].at(0, i)) : 0.0f;
    }
  }
  store(out, sums);
}

}  // namespace ops
