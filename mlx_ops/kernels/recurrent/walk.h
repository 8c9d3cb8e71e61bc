// Carries a state through the chunks of one head, or with C::REVERSE its gradient back through them.
//
// The state stays in an accumulator. Its rows are the value's channels, which do not mix, so a
// simdgroup needs nothing from another. All else is transposed to match, with a column for each token.
//
//   Mode       args.v           args.out               args.states
//   forward    the values       the output             absent
//   C::KEEPS   the values       the updates, U         the state before each chunk
//   C::REVERSE the cotangent    the values' gradient   the gradient of the state after each chunk
//
// With C::CHANNELS, q and k are decayed from the chunk's start already, and k_to_end to its end.
// Without C::DELTA an update is only beta times the value, as in Mamba-2.
//
// Each step waits for the one before, so a walk has no time to wait for memory too. If inputs are
// STAGED, the threadgroup has as many simdgroups again, the helpers, which do all loads and stores.
#pragma once

#include "chunk.h"

namespace ops {

template <typename C, typename Args>
struct Walker {
  typedef Accumulator<C::KEY_WIDTH> State;
  typedef Accumulator<CHUNK_TOKENS> Tokens;
  typedef Input<C, C::KEY_WIDTH> Keys;
  typedef Input<C, C::ROWS> Values;
  typedef Input<C, CHUNK_TOKENS> Square;
  enum { READS_OUT = C::REVERSE || !C::KEEPS, FLOATS = C::CHANNELS ? int(C::KEY_WIDTH) : int(DECAY_FLOATS) };

  // Where each input lies in a stage, and then what follows the stages.
  enum { K = 0, Q = K + Keys::WORDS, K_TO_END = Q + READS_OUT * Keys::WORDS, V = K_TO_END + C::CHANNELS * Keys::WORDS };
  enum {
    SCORES = V + Values::WORDS,
    INVERSE = SCORES + READS_OUT * Square::WORDS,
    DECAYS = INVERSE + C::DELTA * Square::WORDS
  };
  enum { STAGE_WORDS = DECAYS + Floats<FLOATS>::WORDS, RESULTS = C::STAGES * STAGE_WORDS };
  enum { KEPT = Values::WORDS, RESULT_WORDS = KEPT + C::KEEPS * Keys::WORDS };

  Args args;
  Place place;
  threadgroup uint* memory;
  int batch, head, key_head, first_row;

  inline Chunk at_step(int step) const thread {
    return chunk_at(args, batch, C::REVERSE ? int(args.chunks) - 1 - step : step);
  }
  inline int64_t number(Chunk chunk) const thread { return chunk.number * args.heads + head; }

  inline auto q(Chunk chunk) const thread { return chunk.of(args.q, args.q_strides, key_head, args.key_size); }
  inline auto k(Chunk chunk) const thread { return chunk.of(args.k, args.k_strides, key_head, args.key_size); }
  inline auto v(Chunk chunk) const thread {
    const auto whole = chunk.of(args.v, args.v_strides, head, args.value_size);
    return whole.from_column(first_row);
  }

  // Where an array is absent, another of its type stands in, and is not read for that.
  template <typename Pointer>
  inline auto k_to_end(Pointer array, Chunk chunk) const thread {
    return chunk.of(array, head, args.heads, args.key_size);
  }
  inline auto k_to_end(Absent, Chunk chunk) const thread { return k(chunk); }

  template <typename Pointer>
  inline auto square(Pointer array, Chunk chunk) const thread {
    return row_block(array + number(chunk) * SQUARE, CHUNK_TOKENS, CHUNK_TOKENS);
  }
  inline auto square(Absent, Chunk chunk) const thread { return k(chunk); }

  inline auto decays(Chunk chunk) const thread { return args.decays + number(chunk) * FLOATS; }

  inline void start_load(int step, int stage) const thread {
    if (step < args.chunks) {
      const Chunk chunk = at_step(step);
      threadgroup uint* to = memory + stage * STAGE_WORDS;
      Keys::start_load(to + K, k(chunk), place);
      if (READS_OUT) Keys::start_load(to + Q, q(chunk), place);
      if (C::CHANNELS) Keys::start_load(to + K_TO_END, k_to_end(args.k_to_end, chunk), place);
      Values::start_load(to + V, v(chunk), place);
      if (READS_OUT) Square::start_load(to + SCORES, square(args.scores, chunk), place);
      if (C::DELTA) Square::start_load(to + INVERSE, square(args.inverse, chunk), place);
      Floats<FLOATS>::start_load(to + DECAYS, decays(chunk), place);
    }
    commit_copies();
  }

  // The threadgroup's rows of state number `index` in an array of them.
  template <typename Pointer>
  inline auto state_at(Pointer array, int64_t index) const thread {
    return row_major(array + (index * args.value_size + first_row) * args.key_size, int(args.value_size) - first_row,
                     args.key_size);
  }

  inline void load_state(thread State& state, Absent) const thread { state.clear(); }

  template <typename Pointer>
  inline void load_state(thread State& state, Pointer array) const thread {
    const auto from = state_at(array, batch * args.heads + head);
    EACH_ELEMENT(C::KEY_WIDTH, i, r, c) {
      const int row = lane_row(place) + 8 * r, column = 8 * i + lane_column(place) + c;
      state.at[i][r][c] = row < from.rows && column < from.width ? from.row(row)[column] : 0.0f;
    }
  }

  // Steps take turns with two places for their results, so that the helpers can store one meanwhile.
  inline threadgroup uint* results(int step) const thread {
    return memory + RESULTS + (C::STAGES > 1 ? step % 2 : 0) * RESULT_WORDS;
  }
  inline auto out_of(Chunk chunk) const thread {
    return chunk.into(args.out, head, args.heads, args.value_size, first_row);
  }

  inline void keep(thread const State&, Absent, int) const thread {}

  template <typename Pointer>
  inline void keep(thread const State& state, Pointer array, int step) const thread {
    put_rows<C>(state, state_at(array, number(at_step(step))), results(step) + KEPT, place);
  }

  inline void flush_results(int step, Absent) const thread {
    flush<C, C::ROWS>(out_of(at_step(step)), results(step), place);
  }

  template <typename Pointer>
  inline void flush_results(int step, Pointer states) const thread {
    flush_results(step, Absent());
    flush<C, C::KEY_WIDTH>(state_at(states, number(at_step(step))), results(step) + KEPT, place);
  }

  // Runs beside the loop of walk(), C::STAGES - 1 steps ahead with the loads and one behind with the stores.
  inline void help() const thread {
    NO_UNROLL
    for (int step = 1 - C::STAGES, stage = 0; step <= args.chunks; ++step) {
      if (step >= 0) wait_for_copies(C::STAGES - 2), meet_helpers();
      start_load(step + C::STAGES - 1, stage);
      stage = stage + 1 < C::STAGES ? stage + 1 : 0;
      if (step > 0) flush_results(step - 1, args.states);
      if (C::STAGES == 1 && step < args.chunks) wait_for_copies(0), meet_helpers();
    }
  }

  template <typename Pointer>
  inline void decay(thread State& state, Pointer vectors) const thread {
    if (C::CHANNELS) scale_columns(state, vectors, 1.0f, place);
    else state.scale(vectors[FROM_START + CHUNK_TOKENS - 1]);
  }

  // Multiplies each token by `sign`, and by its decay unless the keys and queries hold that.
  template <typename Pointer>
  inline void weigh(thread Tokens& tokens, Pointer vector, float sign = 1.0f) const thread {
    if (C::CHANNELS) tokens.scale(sign);
    else scale_columns(tokens, vector, sign, place);
  }

  inline void forward(thread State& state, int step, int stage) const thread {
    const Chunk chunk = at_step(step);
    threadgroup uint* tiles = memory + stage * STAGE_WORDS;
    const auto vectors = Floats<FLOATS>::at(tiles + DECAYS, decays(chunk));
    Tokens recalled, values, updates, out;
    if (C::DELTA) multiply(recalled, state, transposed(Keys::at(tiles + K, k(chunk))), place);
    if (READS_OUT) multiply(out, state, transposed(Keys::at(tiles + Q, q(chunk))), place);
    keep(state, args.states, step);
    load_transposed(C::DELTA ? values : updates, Values::at(tiles + V, v(chunk)), place);
    if (READS_OUT) finish_products(out);
    if (C::DELTA) {
      finish_products(recalled);
      weigh(recalled, vectors + FROM_START);
      EACH_ELEMENT(CHUNK_TOKENS, i, r, c) values.at[i][r][c] -= recalled.at[i][r][c];
      multiply(updates, values, transposed(Square::at(tiles + INVERSE, square(args.inverse, chunk))), place);
    }
    if (READS_OUT) weigh(out, vectors + FROM_START);
    decay(state, vectors);
    if (C::DELTA) finish_products(updates);
    else scale_columns(updates, vectors + RATES, 1.0f, place);

    if (READS_OUT)
      multiply_add(out, updates, transposed(Square::at(tiles + SCORES, square(args.scores, chunk))), place);
    Tokens lasting = updates;
    weigh(lasting, vectors + TO_END);
    multiply_add(state, lasting,
                 Keys::at(tiles + (C::CHANNELS ? int(K_TO_END) : int(K)), k_to_end(args.k_to_end, chunk)), place);
    if (READS_OUT) finish_earlier_products(out);
    put_transposed<C>(READS_OUT ? out : updates, out_of(chunk), results(step), place);
    finish_products(state);
  }

  inline void backward(thread State& dstate, int step, int stage) const thread {
    const Chunk chunk = at_step(step);
    threadgroup uint* tiles = memory + stage * STAGE_WORDS;
    const auto vectors = Floats<FLOATS>::at(tiles + DECAYS, decays(chunk));
    const auto keys = Keys::at(tiles + (C::CHANNELS ? int(K_TO_END) : int(K)), k_to_end(args.k_to_end, chunk));
    Tokens dupdates, dout, dvalues;
    multiply(dupdates, dstate, transposed(keys), place);
    keep(dstate, args.states, step);
    load_transposed(dout, Values::at(tiles + V, v(chunk)), place);
    decay(dstate, vectors);
    finish_products(dupdates);

    weigh(dupdates, vectors + TO_END);
    multiply_add(dupdates, dout, Square::at(tiles + SCORES, square(args.scores, chunk)), place);
    weigh(dout, vectors + FROM_START);
    finish_products(dupdates);
    if (C::DELTA) multiply(dvalues, dupdates, Square::at(tiles + INVERSE, square(args.inverse, chunk)), place);
    multiply_add(dstate, dout, Keys::at(tiles + Q, q(chunk)), place);
    if (C::DELTA) {
      finish_earlier_products(dvalues);
      Tokens drecalled = dvalues;
      weigh(drecalled, vectors + FROM_START, -1.0f);
      multiply_add(dstate, drecalled, Keys::at(tiles + K, k(chunk)), place);
    } else {
      dvalues = dupdates;
      scale_columns(dvalues, vectors + RATES, 1.0f, place);
    }
    put_transposed<C>(dvalues, out_of(chunk), results(step), place);
    finish_products(dstate);
  }
};

template <typename C, typename Args>
inline void walk(thread const Args& args, Place place, threadgroup uint* memory) {
  int rest = place.group();
  const int first_row = next_index(rest, ceil_div(args.value_size, C::ROWS)) * C::ROWS,
            head = next_index(rest, args.heads);
  if (rest >= args.batch) return;
  const bool is_helper = STAGED && same_in_all_lanes(place.simdgroup) >= C::THREADS / 32;
  place.simdgroup %= C::THREADS / 32;
  const Walker<C, Args> walker = {args, place, memory, rest, head, quotient(head, int(args.group)), first_row};
  if (is_helper) return walker.help();

  Accumulator<C::KEY_WIDTH> state;
  walker.load_state(state, args.initial);
  NO_UNROLL
  for (int step = 0, stage = 0; step < args.chunks; ++step, stage = stage + 1 < C::STAGES ? stage + 1 : 0) {
    if (C::STAGES == 1) meet_helpers();
    meet_helpers(), see_loaded_tiles();
    if (C::REVERSE) walker.backward(state, step, stage);
    else walker.forward(state, step, stage);
  }
  meet_helpers();
  store_fragments(state, walker.state_at(args.last, rest * args.heads + head), 0, place);
}

}  // namespace ops
