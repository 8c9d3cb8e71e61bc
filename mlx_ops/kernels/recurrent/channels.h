// What differs if each of the key's channels has its own decay.
//
// The decay between two tokens then lies inside the sum over the channels. Splitting it between the
// factors of a matrix product would divide by decays, so within a chunk plain arithmetic does the work.
#pragma once

#include "gradients.h"
#include "prepare.h"

namespace ops {

enum { GROUP_TOKENS = 8 };

// One channel of one token.
struct Channel {
  float query, key, gamma;
};

// A chunk's queries, keys and decays for one value head.
template <typename Queries, typename Keys, typename Gammas>
struct Channels {
  Queries q;
  Keys k;
  Gammas gammas;
  int length;

  inline float gamma(int token, int channel) const thread { return token < length ? gammas.at(token, channel) : 1.0f; }
  inline Channel at(int token, int channel) const thread {
    return {q.at(token, channel), k.at(token, channel), gamma(token, channel)};
  }
};

template <typename Args>
inline auto channels_of(thread const Args& args, Chunk chunk, int head) {
  const int key_head = quotient(head, int(args.group));
  auto q = chunk.of(args.q, args.q_strides, key_head, args.key_size);
  auto k = chunk.of(args.k, args.k_strides, key_head, args.key_size);
  auto gammas = chunk.of(args.gamma, head, args.heads, args.key_size);
  gammas.rows = first_rows(chunk.length);
  return Channels<RowBlock<decltype(args.q + 0)>, RowBlock<decltype(args.k + 0)>, RowBlock<decltype(args.gamma + 0)>>{
      q, k, gammas, chunk.length};
}

// The simdgroup's sum of values[lane % 8]. Each exchange halves the values that a lane holds.
inline float sum_one_of_eight(thread float (&values)[8], Place place) {
  UNROLL
  for (int count = 4; count > 0; count /= 2) {
    const bool upper = (place.lane & count) != 0;
    UNROLL
    for (int i = 0; i < count; ++i) {
      values[i] =
          (upper ? values[count + i] : values[i]) + simd_shuffle_xor(upper ? values[i] : values[count + i], count);
    }
  }
  const float sum = values[0] + simd_shuffle_xor(values[0], 8);
  return sum + simd_shuffle_xor(sum, 16);
}

// As prepare(). It also stores the queries and keys with the decays that the walks need.
template <typename C, typename Args>
inline void prepare_channels(thread const Args& args, Place place, threadgroup uint* memory) {
  enum { PER_LANE = (C::KEY_WIDTH + 31) / 32 };
  typedef typename C::T T;
  int rest = place.group();
  const int head = next_index(rest, args.heads), index = next_index(rest, args.chunks);
  if (rest >= args.batch) return;
  const Chunk chunk = chunk_at(args, rest, index);
  const int64_t number = chunk.number * args.heads + head, stride = args.heads * args.key_size;
  const auto x = channels_of(args, chunk, head);
  threadgroup float* betas = reinterpret_cast<threadgroup float*>(memory + SYSTEM_WORDS);
  if (place.index() < CHUNK_TOKENS) betas[place.index()] = beta_at(args, chunk, head, place.index());
  threadgroup_barrier(mem_flags::mem_threadgroup);

  NO_UNROLL
  for (int channel = place.index(); channel < C::KEY_WIDTH; channel += C::THREADS) {
    const int64_t start = chunk.first_token * stride + head * args.key_size + channel;
    float from_start = 1.0f, to_end = 1.0f;
    NO_UNROLL
    for (int first = 0; first < CHUNK_TOKENS; first += GROUP_TOKENS) {
      float queries[GROUP_TOKENS], keys[GROUP_TOKENS], last_keys[GROUP_TOKENS];
      UNROLL
      for (int t = 0; t < GROUP_TOKENS; ++t) {
        const int token = first + t, other = CHUNK_TOKENS - 1 - token;
        from_start *= x.gamma(token, channel);
        queries[t] = from_start * x.q.at(token, channel), keys[t] = from_start * x.k.at(token, channel);
        last_keys[t] = to_end * x.k.at(other, channel);
        to_end *= x.gamma(other, channel);
      }
      UNROLL
      for (int t = 0; t < GROUP_TOKENS; ++t) {
        const int token = first + t, other = CHUNK_TOKENS - 1 - token;
        if (channel >= args.key_size) continue;
        if (token < chunk.length)
          args.q_from_start[start + token * stride] = T(queries[t]),
                                            args.k_from_start[start + token * stride] = T(keys[t]);
        if (other < chunk.length) args.k_to_end[start + other * stride] = T(last_keys[t]);
      }
    }
    args.decays[number * C::KEY_WIDTH + channel] = from_start;
  }

  // A simdgroup takes a group of columns down the rows, and decays those keys as it goes.
  NO_UNROLL
  for (int first = place.simdgroup * GROUP_TOKENS; first < CHUNK_TOKENS; first += C::THREADS / 32 * GROUP_TOKENS) {
    float decayed[GROUP_TOKENS][PER_LANE] = {};
    device T* scores = args.scores + (number * SQUARE + first + place.lane);
    for (int row = 0; row < first && place.lane < GROUP_TOKENS; ++row) scores[row * CHUNK_TOKENS] = T(0.0f);
    Channel next[PER_LANE];  // Each row is loaded while the one before is in use.
    UNROLL
    for (int p = 0; p < PER_LANE; ++p) next[p] = x.at(first, 32 * p + place.lane);
    NO_UNROLL
    for (int row = first; row < CHUNK_TOKENS; ++row) {
      float with_query[GROUP_TOKENS] = {}, with_key[GROUP_TOKENS] = {};
      const float beta = betas[row];
      UNROLL
      for (int p = 0; p < PER_LANE; ++p) {
        const float query = next[p].query, key = next[p].key, gamma = next[p].gamma;
        next[p] = x.at((row + 1) % CHUNK_TOKENS, 32 * p + place.lane);
        UNROLL
        for (int t = 0; t < GROUP_TOKENS; ++t) {
          decayed[t][p] = row == first + t ? key : gamma * decayed[t][p];
          with_query[t] += query * decayed[t][p], with_key[t] += key * decayed[t][p];
        }
      }
      const float score = sum_one_of_eight(with_query, place), of_keys = sum_one_of_eight(with_key, place);
      if (place.lane >= GROUP_TOKENS) continue;
      scores[row * CHUNK_TOKENS] = T(score);
      reinterpret_cast<threadgroup float*>(memory)[row * SYSTEM_PITCH + first + place.lane] = beta * of_keys;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  invert(memory, betas[place.index() % CHUNK_TOKENS], args.inverse + number * SQUARE, place);
}

// Stores the results of ValueProducts, for channel_gradients(). A threadgroup takes one value head.
template <typename C, typename Args>
inline void store_value_products(thread const Args& args, Place place, threadgroup uint* memory) {
  int rest = place.group();
  const int first = next_index(rest, ceil_div(args.key_size, SLICE)) * SLICE;
  const int head = next_index(rest, args.heads), index = next_index(rest, args.chunks);
  if (rest >= args.batch) return;
  const Chunk chunk = chunk_at(args, rest, index);
  const int64_t number = chunk.number * args.heads + head;
  const ValueProducts<C, Args> products = {args, place, memory, chunk, head, first};
  products.start_load();
  wait_for_tiles();

  Slice dquery, dread, dwrite, ddecay;
  products.of_reads(dquery, dread), products.of_writes(dwrite, ddecay);
  store_fragments(dquery, chunk.into(args.dquery, head, args.heads, args.key_size, first), 0, place);
  store_fragments(dread, chunk.into(args.dread, head, args.heads, args.key_size, first), 0, place);
  store_fragments(dwrite, chunk.into(args.dwrite, head, args.heads, args.key_size, first), 0, place);
  UNROLL
  for (int r = 0; r < LANE_ROWS; ++r) {
    const int channel = first + lane_row(place) + 8 * r;
    const float whole = diagonal_of(ddecay, r, place);
    if (lane_column(place) == 0 && channel < args.key_size) args.ddecay[number * args.key_size + channel] = whole;
  }
  if (first > 0) return;
  Slice dscores, dsystem;
  products.of_scores(dscores), products.of_system(dsystem);
  UNROLL
  for (int r = 0; r < LANE_ROWS; ++r) {
    const int token = lane_row(place) + 8 * r;
    const float own = diagonal_of(dsystem, r, place);
    if (lane_column(place) == 0) products.store_dbeta(token, own, beta_at(args, chunk, head, token));
  }
  store_fragments(dscores, row_major<CHUNK_TOKENS>(args.dscores + number * SQUARE, CHUNK_TOKENS), 0, place);
  store_fragments(dsystem, row_major<CHUNK_TOKENS>(args.dsystem + number * SQUARE, CHUNK_TOKENS), 0, place);
}

// A thread takes one channel of a chunk, and makes the sums of gradients() for a group of tokens at a time.
//
// `dq[i]` and `dk[i]` sum what the state and the tokens before the group give to row i, decayed up to the
// group. `dend` is the same for the state after the chunk. Horner's rule brings in the later decays.
template <typename C, typename Args>
inline void channel_gradients(thread const Args& args, Place place) {
  typedef typename C::T T;
  int rest = place.group();
  const int channel = next_index(rest, ceil_div(args.key_size, place.width)) * place.width + place.index();
  const int head = next_index(rest, args.heads), index = next_index(rest, args.chunks);
  if (rest >= args.batch || channel >= args.key_size) return;
  const Chunk chunk = chunk_at(args, rest, index);
  const int64_t number = chunk.number * args.heads + head;
  const auto x = channels_of(args, chunk, head);
  const auto dquery = chunk.of(args.dquery, head, args.heads, args.key_size);
  const auto dread = chunk.of(args.dread, head, args.heads, args.key_size);
  const auto dwrite = chunk.of(args.dwrite, head, args.heads, args.key_size);

  float dq[CHUNK_TOKENS], dk[CHUNK_TOKENS], dend = args.ddecay[number * args.key_size + channel];
  for (int row = 0; row < chunk.length; ++row) dq[row] = dquery.at(row, channel), dk[row] = -dread.at(row, channel);
  NO_UNROLL
  for (int first = 0; first < chunk.length; first += GROUP_TOKENS) {
    float keys[GROUP_TOKENS], gammas[GROUP_TOKENS], dgammas[GROUP_TOKENS], dkeys[GROUP_TOKENS], next_gamma = 1.0f;
    UNROLL
    for (int t = 0; t < GROUP_TOKENS; ++t) {
      keys[t] = x.k.at(first + t, channel), gammas[t] = x.gamma(first + t, channel);
      dgammas[t] = dend, dkeys[t] = dwrite.at(first + t, channel);
      dend = gammas[t] * dend + dkeys[t] * keys[t];
    }
    NO_UNROLL
    for (int row = chunk.length - 1; row >= first; --row) {
      enum { WIDTH = 16 / sizeof(T) };
      Pack<T, WIDTH> dscores[GROUP_TOKENS / WIDTH], dsystem[GROUP_TOKENS / WIDTH];
      UNROLL
      for (int p = 0; p < GROUP_TOKENS / WIDTH; ++p) {
        const int64_t at = number * SQUARE + (row * CHUNK_TOKENS + first + p * WIDTH);
        load_wide(dscores[p], args.dscores + at), load_wide(dsystem[p], args.dsystem + at);
      }
      const float query = x.q.at(row, channel), key = x.k.at(row, channel), gamma = x.gamma(row, channel);
      float to_query = dq[row], to_key = dk[row];
      UNROLL
      for (int t = 0; t < GROUP_TOKENS; ++t) {
        if (row < first + t) continue;
        const float dscore = float(element(dscores[t / WIDTH], t % WIDTH));
        const float dproduct = row > first + t ? -float(element(dsystem[t / WIDTH], t % WIDTH)) : 0.0f;
        dgammas[t] = dgammas[t] * next_gamma + query * to_query + key * to_key;
        dkeys[t] = dkeys[t] * next_gamma + query * dscore + key * dproduct;
        to_query = gammas[t] * to_query + dscore * keys[t], to_key = gammas[t] * to_key + dproduct * keys[t];
      }
      dq[row] = to_query, dk[row] = to_key, next_gamma = gamma;
    }
    UNROLL
    for (int t = 0; t < GROUP_TOKENS; ++t) {
      if (first + t >= chunk.length) continue;
      const int64_t at = ((chunk.first_token + first + t) * args.heads + head) * args.key_size + channel;
      args.dq[at] = T(dq[first + t]), args.dk[at] = T(dk[first + t] + dkeys[t]), args.dgamma[at] = dgammas[t];
    }
  }
}

}  // namespace ops
