// Which part of an attention call a threadgroup works on.
//
// The query heads that share a KV head are taken together, so that each key is read once for all
// of them: query row r is query r / GROUP of the group's head r % GROUP.
//
// A threadgroup holds a tile of ROWS rows of the scores, and walks along their columns a block at a
// time. The rows are query rows and the columns are keys, or the reverse if BY_KEYS.
//
// The tiles with most work start first. For the gradients of keys, a few sequences take turns, so that no long tile
// starts last.
//
// Each kernel takes a struct C of compile-time choices, which ops/attention/kernels.py writes.
#pragma once

#include "../matrix/column_loader.h"
#include "../matrix/matrix.h"
#include "../matrix/pipeline.h"

namespace ops {

enum { HEADS_TOGETHER = 16 };  // KV heads whose threadgroups take turns

inline int clamped(int x, int low, int high) { return x < low ? low : x > high ? high : x; }

// Gives all lanes a word in which bit n is the vote of lane n.
inline uint ballot(bool vote) { return uint(uint64_t(simd_ballot(vote))); }

template <typename C>
struct Problem {
  // How many adjacent rows, and how many adjacent columns, stand at one position.
  enum { ROW_GROUP = C::BY_KEYS ? 1 : C::GROUP, COLUMN_GROUP = C::BY_KEYS ? C::GROUP : 1 };

  int batches, heads, kv_heads, queries, keys;
  int before, after;  // how many keys a query sees on each side of its own position
  int batch, kv_head;
  int head;  // the first query head of the group
  int tile, split;

  template <typename Args>
  inline void begin(thread const Args& args) thread {
    batches = args.q_shape.sizes[0], heads = args.q_shape.sizes[1], queries = args.q_shape.sizes[2];
    kv_heads = args.k_shape.sizes[1], keys = args.k_shape.sizes[2];
    before = int(args.before), after = int(args.after);
  }

  // Finds the part of threadgroup `index`, and says whether there is one. The tiles with most
  // work under a causal mask come first, so that the last threadgroups to run are short ones.
  // Tiles of keys are long, so for them a few sequences take turns. With more, the blocks that they
  // share would fall out of the cache.
  inline bool locate(uint index, uint splits) thread {
    const uint tiles = ceil_div(rows(), C::ROWS);
    kv_head = index % uint(kv_heads), index /= uint(kv_heads);
    head = kv_head * C::GROUP;
    split = index % splits, index /= splits;
    if (!C::BY_KEYS) {
      batch = index / tiles, tile = tiles - 1 - index % tiles;
      return batch < batches;
    }
    const uint together = ceil_div(HEADS_TOGETHER, kv_heads);
    const int first = index / (tiles * together) * together;
    if (first >= batches) return false;
    const uint count = minimum(int(together), batches - first), own = index - first * tiles;
    tile = own / count, batch = first + own % count;
    return tile < int(tiles);
  }

  inline int query_rows() const thread { return queries * C::GROUP; }
  inline int rows() const thread { return C::BY_KEYS ? keys : query_rows(); }
  inline int columns() const thread { return C::BY_KEYS ? query_rows() : keys; }
  inline int first_row() const thread { return tile * C::ROWS; }

  inline Span rows_of_tile() const thread { return {first_row(), minimum(first_row() + int(C::ROWS), rows())}; }

  inline Span columns_of(int block) const thread {
    return {block * C::BLOCK, minimum((block + 1) * int(C::BLOCK), columns())};
  }

  // The columns that a row sees under the causal rule and the window.
  inline Span visible(int row) const thread {
    const int middle = C::BY_KEYS ? row - (keys - queries) : quotient(row, int(C::GROUP)) + (keys - queries);
    const int size = C::BY_KEYS ? queries : keys, each = COLUMN_GROUP;
    const Span span = {clamped(middle - (C::BY_KEYS ? after : before), 0, size) * each,
                       clamped(middle + (C::BY_KEYS ? before : after) + 1, 0, size) * each};
    return span;
  }

  // The blocks in which some row of the tile sees a column.
  inline Span visible_blocks() const thread {
    const int last_row = minimum(first_row() + int(C::ROWS), rows()) - 1;
    const Span span = {quotient(visible(first_row()).begin, int(C::BLOCK)), ceil_div(visible(last_row).end, C::BLOCK)};
    return span;
  }

  // The blocks in which all rows of the tile see all columns.
  inline Span interior_blocks() const thread {
    const int last_row = minimum(first_row() + int(C::ROWS), rows()) - 1;
    const Span span = {ceil_div(visible(last_row).begin, C::BLOCK), quotient(visible(first_row()).end, int(C::BLOCK))};
    return span;
  }
};

// The inputs are (batch, heads, length, WIDTH), with any strides.
template <int WIDTH, typename C, typename Pointer>
inline DeviceMatrix<Pointer, C::GROUP, WIDTH> query_input(Problem<C> p, Pointer array,
                                                          constant const int64_t* strides) {
  return {array + (p.batch * strides[0] + p.head * strides[1]), p.query_rows(), strides[2], strides[1], strides[3]};
}

template <int WIDTH, typename C, typename Pointer>
inline DeviceMatrix<Pointer, 1, WIDTH> key_input(Problem<C> p, Pointer array, constant const int64_t* strides) {
  return {array + (p.batch * strides[0] + p.kv_head * strides[1]), p.keys, strides[2], 0, strides[3]};
}

// The outputs are (batch, length, heads, WIDTH), so that a model can merge the heads without a copy.
template <int WIDTH, typename C, typename Pointer>
inline DeviceMatrix<Pointer, C::GROUP, WIDTH> query_output(Problem<C> p, Pointer array) {
  return {array + (int64_t(p.batch) * p.queries * p.heads + p.head) * WIDTH, p.query_rows(), p.heads * WIDTH, WIDTH, 1};
}

template <int WIDTH, typename C, typename Pointer>
inline DeviceMatrix<Pointer, 1, WIDTH> key_output(Problem<C> p, Pointer array) {
  return {array + (int64_t(p.batch) * p.keys * p.kv_heads + p.kv_head) * WIDTH, p.keys, p.kv_heads * WIDTH, 0, 1};
}

}  // namespace ops
