// out = x / rms(x) * scale * weight * silu(gate), for each head of each token, and its gradients.
//
// C::LANES threads take one head, and each holds C::PACKS packs of 16 bytes. A token's whole hidden state counts as
// one wide head. The weight and the gate may be absent. Inputs have the axes (batch, token, head, channel), with any
// strides.
#pragma once

#include "../common/tile.h"
#include "../elementwise/activations.h"

namespace ops {

template <typename C>
struct HeadPart {
  enum { WIDTH = 16 / sizeof(typename C::T) };
  int batch, token, head, channel;
  bool exists;

  template <typename Pointer, typename Strides>
  inline void load(thread float (&to)[WIDTH], Pointer array, Strides strides) const thread {
    Tile<typename C::T, WIDTH, 1> tile = {};
    tile.load(array + (batch * strides[0] + token * strides[1] + head * strides[2] + channel * strides[3]), strides[3],
              0, int(exists));
    UNROLL
    for (int i = 0; i < WIDTH; ++i) to[i] = float(tile.at(0, i));
  }

  inline void load(thread float (&to)[WIDTH], Absent, Absent) const thread {
    UNROLL
    for (int i = 0; i < WIDTH; ++i) to[i] = 1.0f;
  }
};

// The sum over a head's threads. If they span simdgroups, each of those has a float in `memory`.
template <typename C>
inline float head_sum(float value, Place place, threadgroup float* memory) {
  UNROLL
  for (int lanes = 1; lanes < C::LANES && lanes < 32; lanes *= 2) value += simd_shuffle_xor(value, lanes);
  if (C::LANES <= 32) return value;
  if (place.index() % 32 == 0) memory[place.index() / 32] = value;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  float total = 0.0f;
  UNROLL
  for (int i = 0; i < C::LANES / 32; ++i) total += memory[place.index() / C::LANES * (C::LANES / 32) + i];
  return total;
}

template <typename T, int WIDTH>
inline void store_part(device T* to, thread const float (&values)[WIDTH]) {
  store(to, values);
}

template <int WIDTH>
inline void store_part(Absent, thread const float (&)[WIDTH]) {}

// With C::BACKWARD, args.out is the gradient of x.
template <typename C, typename Args>
inline void normalize(thread const Args& args, Place place, threadgroup float* memory) {
  enum { WIDTH = HeadPart<C>::WIDTH };
  const int row = int(place.group()) * (place.width / C::LANES) + place.index() / C::LANES;
  const int token = quotient(row, int(args.heads)), batch = quotient(token, int(args.length));
  HeadPart<C> parts[C::PACKS];
  float x[C::PACKS][WIDTH], out[C::PACKS][WIDTH], dgate[C::PACKS][WIDTH], squares = 0.0f, along = 0.0f;
  UNROLL
  for (int p = 0; p < C::PACKS; ++p) {
    const int channel = (p * C::LANES + place.index() % C::LANES) * WIDTH;
    parts[p] = {batch, token - batch * int(args.length), row - token * int(args.heads), channel,
                batch < args.batch && channel < args.size};
    float weight[WIDTH], gate[WIDTH], cotangent[WIDTH];
    parts[p].load(x[p], args.x, args.x_strides), parts[p].load(gate, args.gate, args.gate_strides);
    parts[p].load(cotangent, args.cotangent, args.cotangent_strides);
    parts[p].load(weight, args.weight, args.weight_strides);
    UNROLL
    for (int i = 0; i < WIDTH; ++i) {
      Dual open = {1.0f, 0.0f};
      if (C::GATED) open = silu(gate[i], WIDTH == 8);
      const float factor = args.scale * weight[i] * cotangent[i];
      out[p][i] = factor * open.value, dgate[p][i] = factor * open.derivative;
      squares += x[p][i] * x[p][i], along += out[p][i] * x[p][i];
    }
  }

  const float share = fast_reciprocal(float(args.size));
  const float inverse = rsqrt(head_sum<C>(squares, place, memory) * share + args.eps);
  if (C::BACKWARD) along = head_sum<C>(along, place, memory + place.width / 32) * share * inverse;
  UNROLL
  for (int p = 0; p < C::PACKS; ++p) {
    UNROLL
    for (int i = 0; i < WIDTH; ++i) {
      const float unit = x[p][i] * inverse;
      out[p][i] = C::BACKWARD ? inverse * (out[p][i] - unit * along) : out[p][i] * unit, dgate[p][i] *= unit;
    }
    const auto at = row * args.size + parts[p].channel;
    if (parts[p].exists) store(args.out + at, out[p]), store_part(args.dgate + at, dgate[p]);
  }
}

}  // namespace ops
