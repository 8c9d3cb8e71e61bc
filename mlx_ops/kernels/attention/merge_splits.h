// Joins the outputs that the splits of a forward pass made from their shares of the keys.
// A thread takes one element.
#pragma once

#include "softmax.h"

namespace ops {

template <typename C, typename Args>
inline void merge_splits(thread const Args& args, Place place) {
  const int splits = args.partials_shape.from_end(4), width = args.partials_shape.from_end(0);
  const int rows = quotient(args.partials_shape.template leading<int>(1), splits);
  const int index = place.group() * place.width + place.index(), row = quotient(index, width);
  if (row >= rows) return;
  float max = -LARGEST_FLOAT, sum = 0.0f, total = 0.0f;
  for (int split = 0; split < splits; ++split) max = fmax(max, args.states[2 * (split * rows + row)]);
  for (int split = 0; split < splits; ++split) {
    const int at = 2 * (split * rows + row);
    const float weight = args.states[at + 1] * exponential<C>(args.states[at] - max);
    sum += weight;
    total += weight * args.partials[split * rows * width + index];
  }
  store_one(args.output + index, total * normalizer(sum, true));
  if (index == row * width) args.state[2 * row] = max, args.state[2 * row + 1] = sum;
}

}  // namespace ops
