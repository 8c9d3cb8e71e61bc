// All of a chunk that does not depend on the state. A threadgroup takes one chunk of one value head.
//
//   scores   the decayed products of queries and keys, P
//   inverse  T = (I + beta A)^-1 beta, where A is the same for keys and earlier keys
//   decays   as chunk.h describes, or with C::CHANNELS each channel's decay over the whole chunk
#pragma once

#include "decays.h"

namespace ops {

inline void invert(threadgroup uint*, float, Absent, Place) {}

template <typename C, typename Args>
inline void prepare(thread const Args& args, Place place, threadgroup uint* memory) {
  typedef Input<C, C::KEY_WIDTH> Keys;
  enum { RESULT_WORDS = SYSTEM_WORDS + Input<C, CHUNK_TOKENS>::WORDS };
  enum { TILE_WORDS = 2 * Keys::WORDS > RESULT_WORDS ? 2 * Keys::WORDS : int(RESULT_WORDS) };
  int rest = place.group();
  const int head = next_index(rest, args.heads), index = next_index(rest, args.chunks);
  if (rest >= args.batch) return;
  const Chunk chunk = chunk_at(args, rest, index);
  const int key_head = quotient(head, int(args.group));
  const int64_t number = chunk.number * args.heads + head;

  const auto q = chunk.of(args.q, args.q_strides, key_head, args.key_size);
  const auto k = chunk.of(args.k, args.k_strides, key_head, args.key_size);
  Keys::start_load(memory, q, place), Keys::start_load(memory + Keys::WORDS, k, place);
  const float beta = beta_at(args, chunk, head, place.index());
  float row_betas[LANE_ROWS];
  UNROLL
  for (int r = 0; r < LANE_ROWS; ++r) row_betas[r] = beta_at(args, chunk, head, lane_row(place) + 8 * r);
  const Decays decays = {reinterpret_cast<threadgroup float*>(memory + TILE_WORDS)};
  if (place.simdgroup == 2) decays.fill(args, chunk, head, place);
  wait_for_tiles();

  Accumulator<CHUNK_TOKENS> scores, system, between;
  const auto keys = Keys::at(memory + Keys::WORDS, k);
  multiply(scores, Keys::at(memory, q), transposed(keys), place);
  if (C::DELTA) multiply(system, keys, transposed(keys), place);
  if (place.index() < CHUNK_TOKENS) {
    device float* vectors = args.decays + (number * DECAY_FLOATS + place.index());
    vectors[FROM_START] = decays.from_start(place.index()), vectors[TO_END] = decays.after()[place.index()],
    vectors[RATES] = beta;
  }
  decays.between(between, place);
  finish_products(scores);
  if (C::DELTA) finish_products(system);
  threadgroup_barrier(mem_flags::mem_threadgroup);  // The results take the place of the tiles.
  if (C::DELTA) {
    threadgroup float* line =
        reinterpret_cast<threadgroup float*>(memory) + (lane_row(place) * SYSTEM_PITCH + lane_column(place));
    EACH_ELEMENT(CHUNK_TOKENS, i, r, c)
      line[8 * r * SYSTEM_PITCH + 8 * i + c] = row_betas[r] * between.at[i][r][c] * system.at[i][r][c];
  }
  EACH_ELEMENT(CHUNK_TOKENS, i, r, c) scores.at[i][r][c] *= between.at[i][r][c];
  const auto stored = row_major<CHUNK_TOKENS>(args.scores + number * SQUARE, CHUNK_TOKENS);
  put_rows<C>(scores, stored, memory + SYSTEM_WORDS, place);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  flush<C, CHUNK_TOKENS>(stored, memory + SYSTEM_WORDS, place);
  invert(memory, beta, args.inverse + number * SQUARE, place);
}

}  // namespace ops
