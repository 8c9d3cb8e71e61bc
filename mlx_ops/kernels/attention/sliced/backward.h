// The backward pass for wide heads, in two steps over a part of the queries.
//
// Making the scores again for each slice of each gradient would cost several times the work. So the
// first step stores the probabilities and the scores' gradients, and each gradient is then a product.
// Both steps see the scores as square blocks, and args.visits says which of those were stored.
// The store is about four times the size of the queries, or 64 MiB if that is more.
#pragma once

#include "../backward/score_gradients.h"
#include "slices.h"

namespace ops {

enum { SKIPPED, VISITED, MIXED };

// The stored arrays have the axes (batch, KV head, query row, key), padded to whole blocks.
template <typename C>
struct Workspace {
  static_assert(int(C::ROWS) == int(C::BLOCK), "blocks are square");
  int tiles, blocks;  // of query rows, and of keys
  int64_t matrix;

  template <typename Pointer>
  inline auto of(Pointer array) const thread {
    return row_major(array + matrix * tiles * blocks * (C::BLOCK * C::BLOCK), tiles * C::BLOCK, blocks * C::BLOCK);
  }

  inline int64_t number(int tile, int block) const thread { return (matrix * tiles + tile) * blocks + block; }
};

template <typename C>
inline Workspace<C> workspace_of(Problem<C> p) {
  return {ceil_div(p.query_rows(), C::BLOCK), ceil_div(p.keys, C::BLOCK), int64_t(p.batch) * p.kv_heads + p.kv_head};
}

// For each block: the slices of the queries and keys, and then those of the cotangents and values.
template <typename C, typename Args>
struct ScoreItems {
  enum {
    KEY_SLICES = (C::KEY_SIZE + C::DEPTH - 1) / C::DEPTH,
    VALUE_SLICES = (C::VALUE_SIZE + C::DEPTH - 1) / C::DEPTH
  };
  Steps<KEY_SLICES + VALUE_SLICES, VisitedBlocks<C, Args>> next;

  inline void load_next(threadgroup uint* memory) thread {
    if (!next.exists()) return;
    thread const Args& a = next.blocks.args;
    const Problem<C> p = next.blocks.problem;
    if (next.step < KEY_SLICES) {
      SlicePair<C>::load(memory, query_input<C::KEY_SIZE>(p, a.q, a.q_strides),
                         key_input<C::KEY_SIZE>(p, a.k, a.k_strides), p, next.block, next.step, next.blocks.place);
    } else {
      SlicePair<C>::load(memory, query_input<C::VALUE_SIZE>(p, a.cotangent, a.cotangent_strides),
                         key_input<C::VALUE_SIZE>(p, a.v, a.v_strides), p, next.block, next.step - KEY_SLICES,
                         next.blocks.place);
    }
    next.advance();
  }
};

// The first step. A threadgroup takes a tile of query rows, and one of args.splits equal spans of the blocks.
template <typename C, typename Args>
inline void attention_sliced_scores(thread const Args& args, Place place, threadgroup uint* memory) {
  typedef ScoreItems<C, Args> Items;
  typedef Ring<C::STAGES, SlicePair<C>::WORDS, Items> Slices;
  typedef SharedTile<typename C::Stored, C::ROWS, C::BLOCK, C::THREADS> Result;
  static_assert(Slices::WORDS + 2 * Result::WORDS == C::MEMORY_WORDS, "Slicing in Python disagrees");
  Problem<C> problem;
  problem.begin(args);
  if (!problem.locate(place.group(), int(args.splits))) return;

  const Workspace<C> workspace = workspace_of(problem);
  const int each = ceil_div(workspace.blocks, int(args.splits)), first = problem.split * each,
            end = minimum(first + each, workspace.blocks);
  const auto visits = args.visits + workspace.number(problem.tile, 0);
  for (int block = first; block < end && place.index() == 0; ++block) visits[block] = SKIPPED;
  const Span visible = problem.visible_blocks();
  auto blocks =
      visited_blocks({visible.begin > first ? visible.begin : first, minimum(visible.end, end)}, args, problem, place);
  Slices ring = {{{blocks}}, memory};
  ring.items.next.begin(), ring.begin();
  Mask<C> mask = {problem, place};
  mask.begin(args);
  RowStatistics statistics;
  statistics.begin(args, mask);

  const Result of_p = {memory + Slices::WORDS}, of_ds = {memory + Slices::WORDS + Result::WORDS};
  for (ScoreBlock block = blocks.from(blocks.span.begin); block.index < blocks.span.end;
       block = blocks.from(block.index + 1)) {
    Accumulator<C::BLOCK> p, ds;
    SlicePair<C>::multiply_all(p, ring, Items::KEY_SLICES, true, place);
    SlicePair<C>::multiply_all(ds, ring, Items::VALUE_SLICES, true, place);
    score_gradients<false>(p, ds, args, mask, block, statistics);
    UNROLL
    for (int i = 0; i < C::BLOCK / 8; ++i) {
      UNROLL
      for (int r = 0; r < LANE_ROWS; ++r) {
        of_p.store_pair(lane_row(place) + 8 * r, lane_column(place) + 8 * i, p.at[i][r]);
        of_ds.store_pair(lane_row(place) + 8 * r, lane_column(place) + 8 * i, ds.at[i][r]);
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    store_tile(of_p, workspace.of(args.p_scratch), problem.first_row(), block.index * C::BLOCK, place);
    store_tile(of_ds, workspace.of(args.ds_scratch), problem.first_row(), block.index * C::BLOCK, place);
    if (place.index() == 0) visits[block.index] = block.mixed ? MIXED : VISITED;
  }
}

// As VisitedBlocks, for the blocks that the first step has stored.
template <typename Pointer>
struct StoredBlocks {
  Pointer visits;
  int stride;
  Span span;

  inline ScoreBlock from(int index) const thread {
    while (index < span.end && visits[index * stride] == SKIPPED) ++index;
    return {index, index < span.end && visits[index * stride] == MIXED};
  }
};

// For each block: C::TERMS columns of the stored weights at a time, and the rows of the matrix that they multiply.
template <typename C, typename Blocks, typename Weights, typename Matrix>
struct ProductItems {
  typedef SharedTile<typename C::Stored, C::BY_KEYS ? C::TERMS : C::ROWS, C::BY_KEYS ? C::ROWS : C::TERMS, C::THREADS>
      Left;
  typedef SharedTile<typename C::T, C::TERMS, C::OUT_COLUMNS, C::THREADS> Right;
  enum { WORDS = Left::WORDS + Right::WORDS };
  Steps<C::BLOCK / C::TERMS, Blocks> next;
  Weights weights;
  Matrix matrix;
  int first_row, first_feature;
  Place place;

  inline void load_next(threadgroup uint* memory) thread {
    if (!next.exists()) return;
    const int term = next.block * C::BLOCK + next.step * C::TERMS;
    load_tile(Left{memory}, weights, C::BY_KEYS ? term : first_row, C::BY_KEYS ? first_row : term, place);
    load_tile(Right{memory + Left::WORDS}, matrix, term, first_feature, place);
    next.advance();
  }
};

template <int N, int SIZE, typename C, typename Args>
inline void add_earlier(thread Accumulator<N>&, Absent, thread const Args&, thread const Mask<C>&, int) {}

// Adds the gradient from earlier parts of the queries, which has the first args.earlier_keys keys.
template <int N, int SIZE, typename C, typename Args, typename Pointer>
inline void add_earlier(thread Accumulator<N>& sum, Pointer earlier, thread const Args& args,
                        thread const Mask<C>& mask, int first) {
  Problem<C> problem = mask.problem;
  problem.keys = args.earlier_keys;
  const auto from = columns_from(key_output<SIZE>(problem, earlier), first);
  EACH_ELEMENT(N, i, r, c) {
    const int column = lane_column(mask.place) + 8 * i + c;
    if (mask.row(r) < from.rows && column < from.columns()) sum.at[i][r][c] += from.row(mask.row(r))[column];
  }
}

// The rows of a product, and what multiplies the weights: keys for query rows, or else the reverse.
template <bool BY_KEYS>
struct Side {
  template <int SIZE, typename C, typename Args>
  static inline auto factor(Problem<C> p, thread const Args& args) {
    return key_input<SIZE>(p, args.factor, args.factor_strides);
  }

  template <int SIZE, typename C, typename Args>
  static inline auto result(Problem<C> p, thread const Args& args) {
    return query_output<SIZE>(p, args.gradient);
  }
};

template <>
struct Side<true> {
  template <int SIZE, typename C, typename Args>
  static inline auto factor(Problem<C> p, thread const Args& args) {
    return query_input<SIZE>(p, args.factor, args.factor_strides);
  }

  template <int SIZE, typename C, typename Args>
  static inline auto result(Problem<C> p, thread const Args& args) {
    return key_output<SIZE>(p, args.gradient);
  }
};

// The second step: args.gradient = args.weights x args.factor, or with BY_KEYS the weights' transpose.
template <typename C, typename Args>
inline void attention_sliced_product(thread const Args& args, Place place, threadgroup uint* memory) {
  enum { SIZE = C::MAKES_DV ? int(C::VALUE_SIZE) : int(C::KEY_SIZE) };
  uint index = place.group();
  const int first = first_feature<C, SIZE>(index);
  Problem<C> problem;
  problem.begin(args);
  if (!problem.locate(index, 1)) return;

  const Workspace<C> workspace = workspace_of(problem);
  typedef StoredBlocks<decltype(args.visits + 0)> Blocks;
  const Blocks blocks = {
      args.visits + (C::BY_KEYS ? workspace.number(0, problem.tile) : workspace.number(problem.tile, 0)),
      C::BY_KEYS ? workspace.blocks : 1, problem.visible_blocks()};
  auto weights = workspace.of(args.weights);
  auto factor = Side<bool(C::BY_KEYS)>::template factor<SIZE>(problem, args);
  typedef ProductItems<C, Blocks, decltype(workspace.of(args.weights)),
                       decltype(Side<bool(C::BY_KEYS)>::template factor<SIZE>(problem, args))>
      Items;
  typedef Ring<C::STAGES, Items::WORDS, Items> Terms;
  static_assert(int(Terms::WORDS) == int(C::MEMORY_WORDS), "Slicing in Python disagrees");
  Terms ring = {{{blocks}, weights, factor, problem.first_row(), first, place}, memory};
  ring.items.next.begin(), ring.begin();
  Mask<C> mask = {problem, place};
  mask.begin(args);

  Accumulator<C::OUT_COLUMNS> sum;
  sum.clear(), finish_products(sum);
  for (ScoreBlock block = blocks.from(blocks.span.begin); block.index < blocks.span.end;
       block = blocks.from(block.index + 1)) {
    NO_UNROLL
    for (int start = 0; start < C::BLOCK; start += C::TERMS) {
      threadgroup uint* tiles = ring.wait();
      const typename Items::Right right = {tiles + Items::Left::WORDS};
      clear_unseen(block, start, mask, args, right);
      multiply_add(sum, View<bool(C::BY_KEYS)>::of(typename Items::Left{tiles}), right, place);
      ring.advance(sum);
    }
  }
  finish_products(sum);
  if (!C::MAKES_DV) sum.scale(args.scale);
  add_earlier<C::OUT_COLUMNS, SIZE>(sum, args.earlier, args, mask, first);
  store_fragments(sum, columns_from(Side<bool(C::BY_KEYS)>::template result<SIZE>(problem, args), first),
                  problem.first_row(), place);
}

}  // namespace ops
