// out = x / rms(x) * scale * weight * silu(gate), for each head of each token, and its gradients.
//
// C::LANES lanes of a simdgroup take one head, and each holds 16 bytes of it. The weight and the gate
// may be absent. Inputs have the axes (batch, token, head, channel), with any strides.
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

  inline float sum(float value) const thread {
    UNROLL
    for (int lanes = 1; lanes < C::LANES; lanes *= 2) value += simd_shuffle_xor(value, lanes);
    return value;
  }
};

template <typename T, int WIDTH>
inline void store_part(device T* to, thread const float (&values)[WIDTH]) {
  store(to, values);
}

template <int WIDTH>
inline void store_part(Absent, thread const float (&)[WIDTH]) {}

// With C::BACKWARD, args.out is the gradient of x.
template <typename C, typename Args>
inline void normalize(thread const Args& args, Place place) {
  enum { WIDTH = HeadPart<C>::WIDTH };
  const int row = int(place.group()) * (place.width / C::LANES) + place.index() / C::LANES,
            channel = place.index() % C::LANES * WIDTH;
  const int token = quotient(row, int(args.heads)), batch = quotient(token, int(args.length));
  const bool exists = batch < args.batch && channel < args.size;
  const HeadPart<C> part = {batch, token - batch * int(args.length), row - token * int(args.heads), channel, exists};
  float x[WIDTH], weight[WIDTH], gate[WIDTH], cotangent[WIDTH], out[WIDTH], dgate[WIDTH], squares = 0.0f, along = 0.0f;
  part.load(x, args.x, args.x_strides), part.load(gate, args.gate, args.gate_strides);
  part.load(cotangent, args.cotangent, args.cotangent_strides), part.load(weight, args.weight, args.weight_strides);

  UNROLL
  for (int i = 0; i < WIDTH; ++i) squares += x[i] * x[i];
  const float share = fast_reciprocal(float(args.size)), inverse = rsqrt(part.sum(squares) * share + args.eps);
  UNROLL
  for (int i = 0; i < WIDTH; ++i) {
    Dual open = {1.0f, 0.0f};
    if (C::GATED) open = silu(gate[i], WIDTH == 8);
    const float factor = args.scale * weight[i] * cotangent[i];
    x[i] *= inverse;
    out[i] = factor * open.value, dgate[i] = factor * open.derivative * x[i], along += out[i] * x[i];
  }
  if (C::BACKWARD) along = part.sum(along) * share;
  UNROLL
  for (int i = 0; i < WIDTH; ++i) out[i] = C::BACKWARD ? inverse * (out[i] - x[i] * along) : out[i] * x[i];
  if (!exists) return;
  store(args.out + (row * args.size + channel), out), store_part(args.dgate + (row * args.size + channel), dgate);
}

}  // namespace ops
