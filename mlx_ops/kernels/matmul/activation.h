// The epilogues that apply an MLP's activation, and its derivative. `Activation` in Python has the formula.
//
// Without C::GATED there is no `up`. If there are scores, row i of `hidden` is multiplied by
// scores[slots[i]].
#pragma once

#include "../elementwise/activations.h"
#include "epilogues.h"

namespace ops {

enum { SILU, GELU, GELU_APPROX, RELU, RELU2, CAPPED_SILU };

template <typename C, typename Args>
inline Dual of_gate(float gate, thread const Args& args) {
  const bool to_half = sizeof(typename C::T) == 2, is_clipped = C::GATE_LIMIT && gate >= args.gate_limit;
  const float x = is_clipped ? args.gate_limit : gate, positive = x < 0.0f ? 0.0f : x;
  Dual y = {positive, x > 0.0f ? 1.0f : 0.0f};
  if (C::FUNCTION == RELU2) y = Dual{positive * positive, 2.0f * positive};
  if (C::FUNCTION == GELU) y = gelu(x);
  if (C::FUNCTION == GELU_APPROX) y = gelu_approx(x);
  if (C::FUNCTION == SILU) y = silu(C::ALPHA ? args.alpha * x : x, to_half);
  if (C::FUNCTION == SILU && C::ALPHA) y.value *= fast_reciprocal(args.alpha);
  if (C::FUNCTION == CAPPED_SILU) {
    const Dual capped = softcap(x, args.gate_cap, fast_reciprocal(args.gate_cap)), s = logistic(x, to_half);
    y = Dual{capped.value * s.value, capped.derivative * s.value + capped.value * s.derivative};
  }
  if (is_clipped) y.derivative = 0.0f;
  if (C::LIMIT && y.value >= args.limit) y = Dual{args.limit, 0.0f};
  return y;
}

template <typename C, typename Args>
inline Dual of_up(float up, thread const Args& args) {
  if (!C::GATED) return {1.0f, 0.0f};
  Dual y = {up, 1.0f};
  if (C::UP_CAP) y = softcap(up, args.up_cap, fast_reciprocal(args.up_cap));
  if (C::UP_LIMIT && fabs(y.value) >= args.up_limit) y = Dual{copysign(args.up_limit, y.value), 0.0f};
  if (C::UP_OFFSET) y.value += args.up_offset;
  return y;
}

template <typename Scores, typename Slots>
inline float score_of(Scores scores, Slots slots, int row) {
  return float(scores[slots[row]]);
}
inline float score_of(Absent, Absent, int) { return 1.0f; }

template <typename Pointer, typename Slots>
inline void store_share(Pointer shares, Slots slots, int row, int tiles, int tile, float share) {
  shares[int64_t(slots[row]) * tiles + tile] = share;
}
inline void store_share(Absent, Absent, int, int, int, float) {}

// The accumulator holds `gate`, and then `up`. Each has an optional addend, bias and output of its own.
template <typename C>
struct Activate {
  template <typename Args>
  static inline void load(thread const Args& args, Work work, Place place, threadgroup uint* memory) {
    load_result_tile<C>(1, args.gate_addend, args, work, place, memory);
    load_result_tile<C>(2, args.up_addend, args, work, place, memory);
  }

  template <typename Result, typename Args>
  static inline void finish(thread Result& c, thread const Args& args, Work work, Place place,
                            threadgroup uint* memory) {
    const auto hidden = result_tile<C>(0, args, work, place, memory),
               gates = result_tile<C>(1, args, work, place, memory), ups = result_tile<C>(2, args, work, place, memory);
    const int64_t biases = work.group * args.columns;
    UNROLL
    for (int r = 0; r < LANE_ROWS; ++r) {
      const float score =
          score_of(args.scores, args.slots, minimum(work.first_row + lane_row(place) + 8 * r, work.end_row - 1));
      UNROLL
      for (int i = 0; i < C::WIDTH / 8; ++i) {
        float gate[2], up[2], result[2];
        UNROLL
        for (int k = 0; k < 2; ++k) {
          const int column = minimum(work.first_column + lane_column(place) + 8 * i + k, hidden.columns - 1);
          gate[k] = c.at[i][r][k] + to_float(args.gate_bias[biases + column]);
          up[k] = c.at[(Result::COLUMNS - C::WIDTH) / 8 + i][r][k] + to_float(args.up_bias[biases + column]);
        }
        gates.add_to(gate, i, r, args.gate_addend), ups.add_to(up, i, r, args.up_addend);
        UNROLL
        for (int k = 0; k < 2; ++k) result[k] = score * of_gate<C>(gate[k], args).value * of_up<C>(up[k], args).value;
        hidden.put(result, i, r);
        if (C::KEEPS) gates.put(gate, i, r);
        if (C::KEEPS && C::GATED) ups.put(up, i, r);
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    hidden.store(args.hidden), gates.store(args.gate), ups.store(args.up);
  }
};

// The accumulator and an optional addend make the gradient of `hidden`. This gives those of `gate` and
// `up`, each column tile's share of that of the scores, and with C::KEEPS `hidden` itself again.
template <typename C>
struct ActivationGradient {
  template <typename Args>
  static inline void load(thread const Args& args, Work work, Place place, threadgroup uint* memory) {
    load_result_tile<C>(0, args.addend, args, work, place, memory);
    load_result_tile<C>(1, args.gate, args, work, place, memory);
    load_result_tile<C>(2, args.up, args, work, place, memory);
  }

  template <typename Args>
  static inline void finish(thread Accumulator<C::WIDTH>& c, thread const Args& args, Work work, Place place,
                            threadgroup uint* memory) {
    const auto hidden = result_tile<C>(0, args, work, place, memory),
               gates = result_tile<C>(1, args, work, place, memory), ups = result_tile<C>(2, args, work, place, memory);
    UNROLL
    for (int r = 0; r < LANE_ROWS; ++r) {
      const int row = work.first_row + lane_row(place) + 8 * r;
      const float score = score_of(args.scores, args.slots, minimum(row, work.end_row - 1));
      float dscore = 0.0f;
      UNROLL
      for (int i = 0; i < C::WIDTH / 8; ++i) {
        float gate[2] = {}, up[2] = {}, result[2];
        hidden.add_to(c.at[i][r], i, r, args.addend), gates.add_to(gate, i, r, args.gate),
            ups.add_to(up, i, r, args.up);
        UNROLL
        for (int k = 0; k < 2; ++k) {
          const Dual g = of_gate<C>(gate[k], args), u = of_up<C>(up[k], args);
          const float dhidden = score * c.at[i][r][k], product = g.value * u.value;
          dscore += c.at[i][r][k] * product, result[k] = score * product;
          gate[k] = dhidden * g.derivative * u.value, up[k] = dhidden * g.value * u.derivative;
        }
        gates.put(gate, i, r);
        if (C::GATED) ups.put(up, i, r);
        if (C::KEEPS) hidden.put(result, i, r);
      }
      dscore = sum_over_row(dscore);
      if (lane_column(place) == 0 && row < work.end_row) {
        store_share(args.dscores, args.slots, row, ceil_div(hidden.columns, C::WIDTH), work.column_tile, dscore);
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    hidden.store(args.hidden), gates.store(args.dgate), ups.store(args.dup);
  }
};

}  // namespace ops
