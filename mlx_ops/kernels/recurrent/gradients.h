// The gradients of the queries, keys, decays and rates, once both walks are done. Chunks are independent.
//
// A threadgroup takes SLICE of the key's channels, in one chunk of one key head. Its rows are the tokens.
#pragma once

#include "decays.h"

namespace ops {

enum { SLICE = 64 };

typedef Accumulator<64> Slice;  // It is also a matrix of tokens by tokens.

inline float sum_of_row(float value) {
  value += simd_shuffle_xor(value, 1);
  return value + simd_shuffle_xor(value, ROW_PARTNER);
}

// The element on the diagonal in the lane's row r.
inline float diagonal_of(thread const Slice& matrix, int r, Place place) {
  const int column = lane_row(place) + 8 * r - lane_column(place);
  float found = 0.0f;
  UNROLL
  for (int i = 0; i < 8; ++i) {
    UNROLL
    for (int c = 0; c < 2; ++c) found = column == 8 * i + c ? matrix.at[i][r][c] : found;
  }
  return sum_of_row(found);
}

// The products that sum over the channels of one value head.
template <typename C, typename Args>
struct ValueProducts {
  typedef Input<C, SLICE> In;
  enum { COTANGENT, UPDATES, DVALUES, STATE, DSTATE, TILES, WORDS = C::VALUE_SLICES * TILES * In::WORDS };
  Args args;
  Place place;
  threadgroup uint* memory;
  Chunk chunk;
  int head, first_channel;

  inline auto cotangent(int slice) const thread {
    const auto whole = chunk.of(args.cotangent, args.cotangent_strides, head, args.value_size);
    return whole.from_column(slice * SLICE);
  }

  template <typename Pointer>
  inline auto tokens(Pointer array, int slice) const thread {
    const auto whole = chunk.of(array, head, args.heads, args.value_size);
    return whole.from_column(slice * SLICE);
  }

  template <typename Pointer>
  inline auto state(Pointer array, int slice) const thread {
    const int64_t row = (chunk.number * args.heads + head) * args.value_size + slice * SLICE;
    const auto whole = row_block(array + row * args.key_size, int(args.value_size) - slice * SLICE, args.key_size);
    return whole.from_column(first_channel);
  }

  inline threadgroup uint* place_of(int tile, int slice) const thread {
    return memory + (slice * TILES + tile) * In::WORDS;
  }

  inline void start_load() const thread {
    UNROLL_ON_CUDA
    for (int s = 0; s < C::VALUE_SLICES; ++s) {
      In::start_load(place_of(COTANGENT, s), cotangent(s), place);
      In::start_load(place_of(UPDATES, s), tokens(args.updates, s), place);
      In::start_load(place_of(DVALUES, s), tokens(args.dv, s), place);
      In::start_load(place_of(STATE, s), state(args.states, s), place);
      In::start_load(place_of(DSTATE, s), state(args.dstates, s), place);
    }
  }

  template <typename Left, typename Right>
  inline void add(int slice, thread Slice& sum, Left left, Right right) const thread {
    if (slice == 0) multiply(sum, left, right, place);
    else multiply_add(sum, left, right, place);
  }

  // The gradients, before any decay, of the queries and (negated) of the keys that read the state.
  inline void of_reads(thread Slice& dquery, thread Slice& dread) const thread {
    UNROLL_ON_CUDA
    for (int s = 0; s < C::VALUE_SLICES; ++s) {
      const auto before = In::at(place_of(STATE, s), state(args.states, s));
      add(s, dquery, In::at(place_of(COTANGENT, s), cotangent(s)), before);
      if (C::DELTA) add(s, dread, In::at(place_of(DVALUES, s), tokens(args.dv, s)), before);
    }
    finish_products(dquery);
    if (C::DELTA) finish_products(dread);
  }

  // The gradient of the keys that write to the state, and on a diagonal that of the state's own decay.
  inline void of_writes(thread Slice& dwrite, thread Slice& ddecay) const thread {
    UNROLL_ON_CUDA
    for (int s = 0; s < C::VALUE_SLICES; ++s) {
      const auto dafter = In::at(place_of(DSTATE, s), state(args.dstates, s));
      add(s, dwrite, In::at(place_of(UPDATES, s), tokens(args.updates, s)), dafter);
      add(s, ddecay, transposed(In::at(place_of(STATE, s), state(args.states, s))), dafter);
    }
    finish_products(dwrite), finish_products(ddecay);
  }

  // The gradient of P.
  inline void of_scores(thread Slice& dscores) const thread {
    UNROLL_ON_CUDA
    for (int s = 0; s < C::VALUE_SLICES; ++s) {
      add(s, dscores, In::at(place_of(COTANGENT, s), cotangent(s)),
          transposed(In::at(place_of(UPDATES, s), tokens(args.updates, s))));
    }
    finish_products(dscores);
  }

  // The gradient of A, negated.
  inline void of_system(thread Slice& dsystem) const thread {
    UNROLL_ON_CUDA
    for (int s = 0; s < C::VALUE_SLICES; ++s) {
      add(s, dsystem, In::at(place_of(DVALUES, s), tokens(args.dv, s)),
          transposed(In::at(place_of(UPDATES, s), tokens(args.updates, s))));
    }
    finish_products(dsystem);
  }

  // A token's update and its value's gradient are each beta times a factor of beta's gradient. So that
  // comes from the diagonal of `dsystem`.
  inline void store_dbeta(int token, float diagonal, float beta) const thread {
    if (first_channel == 0 && token < chunk.length)
      args.dbeta[(chunk.first_token + token) * args.heads + head] = diagonal / beta / beta;
  }
};

// The sums of products of the lane's rows with those of a tile.
template <typename Tile>
inline float dot_rows(thread const Slice& matrix, Tile tile, int r, Place place) {
  float sum = 0.0f, pair[2];
  UNROLL
  for (int i = 0; i < 8; ++i) {
    tile.load_pair(lane_row(place) + 8 * r, lane_column(place) + 8 * i, pair);
    sum += matrix.at[i][r][0] * pair[0] + matrix.at[i][r][1] * pair[1];
  }
  return sum_of_row(sum);
}

inline void add_row(thread Slice& to, float factor, thread const Slice& matrix, int r) {
  UNROLL
  for (int i = 0; i < 8; ++i) {
    UNROLL
    for (int c = 0; c < 2; ++c) to.at[i][r][c] += factor * matrix.at[i][r][c];
  }
}

// Makes an operand of an accumulator, moved down by SHIFT rows. It WAITS if its memory may still be read.
// The memory is that of an input which is no longer needed. Unless inputs are STAGED, all have one place.
template <typename C, bool WAITS, int SHIFT = 0>
inline auto as_tile(thread const Slice& matrix, threadgroup uint* memory, Place place) {
  const SharedTile<typename C::T, CHUNK_TOKENS, CHUNK_TOKENS, C::THREADS> tile = {memory};
  if (WAITS) threadgroup_barrier(mem_flags::mem_threadgroup);
  UNROLL
  for (int r = 0; r < LANE_ROWS; ++r) {
    const int row = lane_row(place) + 8 * r + SHIFT;
    const bool wraps = SHIFT > 0 && row >= CHUNK_TOKENS;
    UNROLL
    for (int i = 0; i < 8; ++i) {
      const float pair[2] = {wraps ? 0.0f : matrix.at[i][r][0], wraps ? 0.0f : matrix.at[i][r][1]};
      tile.store_pair(row % CHUNK_TOKENS, lane_column(place) + 8 * i, pair);
    }
  }
  publish_tiles();
  return tile;
}

// Each simdgroup stores the sums over its own rows.
inline void sum_columns(thread const Slice& matrix, threadgroup float* to, Place place) {
  UNROLL
  for (int i = 0; i < 8; ++i) {
    UNROLL
    for (int c = 0; c < 2; ++c) {
      float sum = 0.0f;
      UNROLL
      for (int r = 0; r < LANE_ROWS; ++r) sum += matrix.at[i][r][c];
      UNROLL
      for (int lanes = 2; lanes < 32; lanes *= 2) {
        if (lanes != ROW_PARTNER) sum += simd_shuffle_xor(sum, lanes);
      }
      if (lane_row(place) % 8 == 0) to[place.simdgroup * CHUNK_TOKENS + 8 * i + lane_column(place) + c] = sum;
    }
  }
}

// Adds one value head's share to dq and dk, and stores the gradients of its decays and rates.
//
// The gradient of decay m sums, over all tokens j before m and i from m on, the gradient of the decay
// between them times the decays on either side of m. So nothing is divided by a decay.
template <typename C, typename Args, typename Queries, typename Keys>
inline void add_head(thread Slice& dq, thread Slice& dk, Queries queries, Keys keys,
                     thread const ValueProducts<C, Args>& products, Decays decays, float beta, device float* dgammas) {
  const Place place = products.place;
  threadgroup float* dto_end = decays.floats + Decays::WORDS;
  threadgroup float* dwhole = dto_end + CHUNK_TOKENS;
  threadgroup float* diagonal = dwhole + CHUNK_TOKENS;
  threadgroup float* sums = diagonal + CHUNK_TOKENS;

  // Three accumulators serve all steps in turn, or CUDA's compiler would run out of registers. Where no
  // product is running, finish_products() only keeps it from moving arithmetic into a later step.
  Slice first, second, dbetween;
  thread Slice &dquery = first, &dwrite = first, &dscores = first, &dsystem = first, &terms = first;
  thread Slice &dread = second, &ddecay = second, &between = second, &system = second;
  float dfrom_start[LANE_ROWS];
  products.of_reads(dquery, dread);
  UNROLL
  for (int r = 0; r < LANE_ROWS; ++r) {
    const float from_start = decays.from_start(lane_row(place) + 8 * r);
    dfrom_start[r] = dot_rows(dquery, queries, r, place) - (C::DELTA ? dot_rows(dread, keys, r, place) : 0.0f);
    add_row(dq, from_start, dquery, r);
    if (C::DELTA) add_row(dk, -from_start, dread, r);
  }
  finish_products(dq), finish_products(dk);
  products.of_writes(dwrite, ddecay);
  UNROLL
  for (int r = 0; r < LANE_ROWS; ++r) {
    const int token = lane_row(place) + 8 * r;
    const float written = dot_rows(dwrite, keys, r, place), whole = diagonal_of(ddecay, r, place);
    if (lane_column(place) == 0) dto_end[token] = written, dwhole[token] = whole;
    add_row(dk, decays.after()[token], dwrite, r);
  }
  finish_products(dk);

  multiply(dbetween, queries, transposed(keys), place);
  products.of_scores(dscores);
  finish_products(dbetween);
  decays.between(between, place);
  EACH_ELEMENT(64, i, r, c) dbetween.at[i][r][c] *= dscores.at[i][r][c], dscores.at[i][r][c] *= between.at[i][r][c];
  finish_products(dbetween);
  const auto dqk = as_tile<C, true>(dscores, products.place_of(products.STATE, 0), place);
  multiply_add(dq, dqk, keys, place), multiply_add(dk, transposed(dqk), queries, place);

  if (C::DELTA) multiply(system, keys, transposed(keys), place);
  products.of_system(dsystem);
  UNROLL
  for (int r = 0; r < LANE_ROWS; ++r) {
    const float own = diagonal_of(dsystem, r, place);
    if (lane_column(place) == 0) diagonal[lane_row(place) + 8 * r] = own;
  }
  if (C::DELTA) {
    finish_products(system);
    EACH_ELEMENT(64, i, r, c) dbetween.at[i][r][c] -= system.at[i][r][c] * dsystem.at[i][r][c];
    finish_products(dbetween);
    decays.between(between, place);
    EACH_ELEMENT(64, i, r, c) {
      const bool is_diagonal = lane_row(place) + 8 * r - lane_column(place) == 8 * i + c;
      dsystem.at[i][r][c] *= is_diagonal ? 0.0f : -between.at[i][r][c];
    }
    const auto dkk = as_tile<C, !STAGED>(dsystem, products.place_of(products.DSTATE, 0), place);
    multiply_add(dk, dkk, keys, place), multiply_add(dk, transposed(dkk), keys, place);
  }

  // The decay from a token to the chunk's end is in the last row of `between`.
  if (lane_row(place) + 8 * (LANE_ROWS - 1) == CHUNK_TOKENS - 1) {
    UNROLL
    for (int i = 0; i < 8; ++i) {
      UNROLL
      for (int c = 0; c < 2; ++c) {
        dbetween.at[i][LANE_ROWS - 1][c] += dto_end[8 * i + lane_column(place) + c];
      }
    }
  }
  multiply(terms, dbetween,
           transposed(as_tile<C, !STAGED, 1>(between, products.place_of(products.COTANGENT, 0), place)), place);
  finish_products(terms), finish_products(dq), finish_products(dk);
  EACH_ELEMENT(64, i, r, c) {
    terms.at[i][r][c] =
        fma(dfrom_start[r], decays.before()[8 * i + lane_column(place) + c], terms.at[i][r][c]) * between.at[i][r][c];
  }
  sum_columns(terms, sums, place);
  const int token = place.index() % CHUNK_TOKENS;
  float dgamma =
      simd_sum(dwhole[place.lane] + dwhole[32 + place.lane]) * decays.before()[token] * decays.after()[token];
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (place.index() >= products.chunk.length) return;
  UNROLL
  for (int s = 0; s < C::THREADS / 32; ++s) dgamma += sums[s * CHUNK_TOKENS + token];
  dgammas[token * products.args.heads] = dgamma;
  products.store_dbeta(token, diagonal[token], beta);
}

// With a decay for each head. args.dgamma has a partial sum for each slice.
template <typename C, typename Args>
inline void gradients(thread const Args& args, Place place, threadgroup uint* memory) {
  typedef Input<C, SLICE> In;
  typedef ValueProducts<C, Args> Products;
  enum {
    TILE_WORDS = STAGED ? int(Products::WORDS)
                        : int(SharedTile<typename C::T, CHUNK_TOKENS, CHUNK_TOKENS, C::THREADS>::WORDS)
  };
  const int slices = ceil_div(args.key_size, SLICE), key_heads = quotient(int(args.heads), int(args.group));
  int rest = place.group();
  const int slice = next_index(rest, slices), key_head = next_index(rest, key_heads),
            index = next_index(rest, args.chunks);
  if (rest >= args.batch) return;
  const Chunk chunk = chunk_at(args, rest, index);

  const auto whole_q = chunk.of(args.q, args.q_strides, key_head, args.key_size);
  const auto whole_k = chunk.of(args.k, args.k_strides, key_head, args.key_size);
  const auto q = whole_q.from_column(slice * SLICE);
  const auto k = whole_k.from_column(slice * SLICE);
  In::start_load(memory, q, place), In::start_load(memory + In::WORDS, k, place);
  const auto queries = In::at(memory, q);
  const auto keys = In::at(memory + In::WORDS, k);
  threadgroup uint* tiles = memory + 2 * In::WORDS;
  const Decays decays = {reinterpret_cast<threadgroup float*>(tiles + TILE_WORDS)};

  Slice dq, dk;
  dq.clear(), dk.clear();
  NO_UNROLL
  for (int head = key_head * args.group; head < (key_head + 1) * args.group; ++head) {
    // The accumulators leave no registers for addresses, so those are computed again for each head.
    const Place here = not_hoisted(place);
    const Products products = {args, here, tiles, chunk, head, slice * SLICE};
    products.start_load();
    if (place.simdgroup == 2) decays.fill(args, chunk, head, here);
    const float beta = beta_at(args, chunk, head, place.index());
    wait_for_tiles();
    add_head(dq, dk, queries, keys, products, decays, beta,
             args.dgamma + ((slice * args.batch * args.length + chunk.first_token) * args.heads + head));
  }
  const auto to_dq = chunk.into(args.dq, key_head, key_heads, args.key_size, slice * SLICE);
  const auto to_dk = chunk.into(args.dk, key_head, key_heads, args.key_size, slice * SLICE);
  put_rows<C>(dq, to_dq, tiles, place), put_rows<C>(dk, to_dk, tiles + In::WORDS, place);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  flush<C, SLICE>(to_dq, tiles, place), flush<C, SLICE>(to_dk, tiles + In::WORDS, place);
}

}  // namespace ops
