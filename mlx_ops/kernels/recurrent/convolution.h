// A causal depthwise convolution of C::TAPS taps, and its gradients.
//
// A thread takes 4 channels of args.run positions in a row, with the last inputs in registers. With
// documents, position p is token args.order[p], so that padding comes last. It then sees only
// args.depth[p] earlier positions, which is -1 for padding. Positions before 0 are those of the state.
#pragma once

#include "../common/softcap.h"
#include "../common/tile.h"
#include "../matrix/device_matrix.h"

namespace ops {

enum { OUTPUT, INPUT_GRADIENT, WEIGHT_GRADIENT };
enum { CHANNELS = 4, BATCH = 8 };

// It takes a third of the instructions of the map `silu`, and is 0 below -88, where that is 1e-36 or less.
inline Dual silu_of_a_sum(float x) {
  const float gate = fast_reciprocal(1.0f + fast_exp2(-1.44269504f * x)), y = x * gate;
  return {y, fma(y, 1.0f - gate, gate)};
}

template <typename Pointer>
inline int value_or(Pointer array, int index, int) {
  return array[index];
}
inline int value_or(Absent, int, int otherwise) { return otherwise; }

template <typename Pointer>
inline void load_floats(thread float (&to)[CHANNELS], Pointer from) {
  UNROLL
  for (int c = 0; c < CHANNELS; ++c) to[c] = to_float(from[c]);
}

template <typename T>
inline void store_floats(device T* to, thread const float (&values)[CHANNELS]) {
  store(to, values);
}
inline void store_floats(Absent, thread const float (&)[CHANNELS]) {}

// The thread's channels of one row of an array with any strides.
template <typename T, typename Pointer>
struct Tokens {
  Pointer base;
  int64_t token_stride, channel_stride;

  inline bool is_aligned() const thread {
    const DeviceMatrix<Pointer, 1, ANY_WIDTH> matrix = {base, 1, token_stride, 0, channel_stride, CHANNELS};
    return allows_wide_loads<CHANNELS * sizeof(T)>(matrix);
  }

  inline void load(thread Pack<T, CHANNELS>& pack, int token, bool aligned) const thread {
    if (aligned) load_wide(pack, base + token * token_stride);
    else gather(pack, base + token * token_stride, channel_stride);
  }
};

template <typename T, typename Pointer, typename Strides>
inline Tokens<T, Pointer> tokens_of(Pointer array, Strides strides, int row, int channel) {
  return {array + (row * strides[0] + channel * strides[2]), strides[1], strides[2]};
}

template <typename C, bool ALIGNED, typename Args, typename Inputs, typename Cotangents>
inline void convolve_run(thread const Args& args, Inputs x, Cotangents cotangent, int row, int run, int channel) {
  typedef typename C::T T;
  enum { TAPS = C::TAPS, KEPT = TAPS - 1 };
  const int length = args.length, first = run * int(args.run), end = minimum(first + int(args.run), length);
  const int64_t row_start = row * args.length, state_end = (row + 1) * int64_t(KEPT);
  const auto order = args.order + row_start;
  const auto depth_of = args.depth + row_start;

  // Slot s of `window` and `dwindow` is the position s before the current one.
  float weights[TAPS][CHANNELS], bias[CHANNELS], window[TAPS][CHANNELS], dwindow[TAPS][CHANNELS] = {};
  float dweights[TAPS][CHANNELS] = {}, dbias[CHANNELS] = {};
  Tile<T, CHANNELS, TAPS> stored;
  stored.load(args.weight + channel * TAPS, int(CHANNELS), CHANNELS * TAPS);
  UNROLL
  for (int i = 0; i < CHANNELS * TAPS; ++i)
    weights[KEPT - i % TAPS][i / TAPS] = float(stored.at(i / CHANNELS, i % CHANNELS));
  load_floats(bias, args.bias + channel);
  UNROLL
  for (int s = 0; s < KEPT; ++s) {
    const int position = first - 1 - s, known = position < 0 ? 0 : position;
    Pack<T, CHANNELS> pack;
    x.load(pack, value_or(order, known, known), ALIGNED);
    UNROLL
    for (int c = 0; c < CHANNELS; ++c) window[s][c] = float(element(pack, c));
    if (position < 0) load_floats(window[s], args.state + ((state_end + position) * args.channels + channel));
  }

  const int channels = args.channels;
  const auto results = args.out + (row_start * channels + channel);

  // An input's gradient is complete only KEPT positions later.
  NO_UNROLL
  for (int start = first; start < end + (C::MODE == INPUT_GRADIENT) * KEPT; start += BATCH) {
    Pack<T, CHANNELS> inputs[BATCH], cotangents[BATCH];
    int tokens[BATCH], depths[BATCH];
    UNROLL
    for (int b = 0; b < BATCH; ++b) {
      const int position = minimum(start + b, length - 1);
      tokens[b] = value_or(order, position, position);
      depths[b] = value_or(depth_of, position, TAPS);
    }
    UNROLL
    for (int b = 0; b < BATCH; ++b) {
      x.load(inputs[b], tokens[b], ALIGNED);
      if (C::MODE != OUTPUT) cotangent.load(cotangents[b], tokens[b], ALIGNED);
    }
    UNROLL
    for (int b = 0; b < BATCH; ++b) {
      const int position = start + b, depth = depths[b], last = C::MODE == INPUT_GRADIENT ? length : end;
      float out[CHANNELS];
      UNROLL
      for (int c = 0; c < CHANNELS; ++c) {
        UNROLL
        for (int s = KEPT; s > 0; --s) window[s][c] = window[s - 1][c], dwindow[s][c] = dwindow[s - 1][c];
        window[0][c] = float(element(inputs[b], c)), dwindow[0][c] = 0.0f;
        float sum = bias[c];
        UNROLL
        for (int s = KEPT; s >= 0; --s) sum = s <= depth ? fma(weights[s][c], window[s][c], sum) : sum;
        Dual y = {sum, 1.0f};
        if (C::SILU) y = silu_of_a_sum(sum);
        out[c] = depth < 0 ? 0.0f : y.value;
        if (C::MODE == OUTPUT) continue;
        const float dsum = depth < 0 || position >= last ? 0.0f : float(element(cotangents[b], c)) * y.derivative;
        dbias[c] += dsum;
        UNROLL
        for (int s = 0; s < TAPS; ++s) {
          if (s <= depth) dwindow[s][c] += weights[s][c] * dsum, dweights[s][c] += window[s][c] * dsum;
        }
      }
      if (C::MODE == OUTPUT && position < end) store(results + int64_t(tokens[b]) * channels, out);
      const int done = position - KEPT;
      if (C::MODE == INPUT_GRADIENT && done >= first && done < end) {
        store(results + int64_t(value_or(order, done, done)) * channels, dwindow[KEPT]);
      }
      if (C::MODE == INPUT_GRADIENT && done < 0 && first == 0) {
        store_floats(args.dstate + ((state_end + done) * args.channels + channel), dwindow[KEPT]);
      }
    }
  }

  // Each run gives partial sums for the taps in order, and then for the bias.
  if (C::MODE != WEIGHT_GRADIENT) return;
  const auto partials = args.out + ((row * args.runs + run) * (TAPS + 1) * args.channels + channel);
  UNROLL
  for (int s = 0; s < TAPS; ++s) store(partials + (KEPT - s) * args.channels, dweights[s]);
  store(partials + TAPS * args.channels, dbias);
}

// `cotangent` is any array like x if there is none.
template <typename C, typename Args, typename Pointer, typename Strides>
inline void convolve(thread const Args& args, Pointer cotangent, Strides cotangent_strides, Place place) {
  const int blocks = ceil_div(args.channels, CHANNELS * place.width), rest = quotient(int(place.group()), blocks);
  const int channel = ((int(place.group()) - rest * blocks) * place.width + place.index()) * CHANNELS;
  const int row = quotient(rest, int(args.runs)), run = rest - row * int(args.runs);
  if (row >= args.batch || channel >= args.channels) return;
  const auto x = tokens_of<typename C::T>(args.x, args.x_strides, row, channel);
  const auto g = tokens_of<typename C::T>(cotangent, cotangent_strides, row, channel);
  if (x.is_aligned() && g.is_aligned()) convolve_run<C, true>(args, x, g, row, run, channel);
  else convolve_run<C, false>(args, x, g, row, run, channel);
}

}  // namespace ops
