// The first step of the backward pass. For each query of each head it writes the max, 1 / sum,
// and delta: the dot product of output and cotangent, less the cotangent of the logsumexp.
// The gradient of a score is then its probability times (cotangent . value - delta).
// A fourth value is what the fma of fused_scale.h subtracts: the logsumexp in base 2, without any large max.
#pragma once

#include "fused_scale.h"

namespace ops {

template <typename Pointer>
inline Pointer row_of(Pointer array, constant const int64_t* strides, int batch, int head, int query) {
  return array + (batch * strides[0] + head * strides[1] + query * strides[2]);
}

template <typename C, typename Args>
inline void attention_statistics(thread const Args& args, Place place) {
  enum { LANES_PER_ROW = C::LANES_PER_ROW, N = 16 / sizeof(typename C::T) };
  enum { STEP = N * LANES_PER_ROW, PACKS = (C::VALUE_SIZE + STEP - 1) / STEP };
  const int heads = args.output_shape.sizes[1], queries = args.output_shape.sizes[2];
  const int rows = args.output_shape.template leading<int>(1), lane = place.lane % LANES_PER_ROW;
  const int index = place.group() * (place.width / LANES_PER_ROW) + place.index() / LANES_PER_ROW;
  const int row = minimum(index, rows - 1), token = quotient(row, heads), batch = quotient(token, queries);
  const int head = row - token * heads, query = token - batch * queries;
  const auto output = row_of(args.output, args.output_strides, batch, head, query);
  const auto cotangent = row_of(args.cotangent, args.cotangent_strides, batch, head, query);

  float delta = 0.0f;
  if (C::VALUE_SIZE % N == 0 && args.output_strides[3] == 1 && args.cotangent_strides[3] == 1) {
    Pack<typename C::T, N> a[PACKS] = {}, b[PACKS] = {};
    load_packs(a, output + lane * N, int(STEP), C::VALUE_SIZE - lane * N);
    load_packs(b, cotangent + lane * N, int(STEP), C::VALUE_SIZE - lane * N);
    UNROLL
    for (int i = 0; i < PACKS * N; ++i) delta += float(element(a[i / N], i % N)) * float(element(b[i / N], i % N));
  } else {
    for (int i = lane; i < C::VALUE_SIZE; i += LANES_PER_ROW) {
      delta += float(output[i * args.output_strides[3]]) * float(cotangent[i * args.cotangent_strides[3]]);
    }
  }
  UNROLL
  for (ushort distance = 1; distance < LANES_PER_ROW; distance *= 2) delta += simd_shuffle_xor(delta, distance);

  const int64_t at = row;
  const float max = args.state[2 * at], inverse = normalizer(args.state[2 * at + 1], true);
  const float statistics[4] = {max, inverse, delta - to_float(args.logsumexp_cotangent[at]),
                               (is_large(max) ? 0.0f : max) - fast_log2(inverse)};
  if (lane == 0 && index < rows) store(args.statistics + 4 * at, statistics);
}

}  // namespace ops
