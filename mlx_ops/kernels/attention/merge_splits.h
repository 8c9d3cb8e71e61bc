// Joins the outputs that the splits of a forward pass made from their shares of the keys.
// A thread takes one element.
#pragma once

#include "softmax.h"

namespace ops {

template <typename C, typename Args>
inline void merge_splits(thread const Args& args, Place place) {
  const int splits = args.workspace_shape.from_end(2), rows = args.workspace_shape.from_end(1);
  const int width = args.workspace_shape.from_end(0) - 2;
  const auto states = args.workspace, outputs = args.workspace + 2 * splits * rows;
  const int index = place.group() * place.width + place.index(), row = quotient(index, width);
  if (row >= rows) return;

  // Taking several splits in a step lets their loads overlap.
  enum { STEP = 8 };
  float max = -LARGEST_FLOAT, sum = 0.0f, total = 0.0f;
  for (int first = 0; first < splits; first += STEP) {
    float maxes[STEP], sums[STEP], partials[STEP], raised = max;
    UNROLL
    for (int i = 0; i < STEP; ++i) {
      const int split = minimum(first + i, splits - 1), at = 2 * (split * rows + row);
      maxes[i] = states[at], sums[i] = states[at + 1], partials[i] = outputs[split * rows * width + index];
      raised = fmax(raised, maxes[i]);
    }
    const float correction = exponential<C>(max - raised);
    max = raised, sum *= correction, total *= correction;
    UNROLL
    for (int i = 0; i < STEP; ++i) {
      const float weight = first + i < splits ? sums[i] * exponential<C>(maxes[i] - max) : 0.0f;
      sum += weight;
      total += weight * partials[i];
    }
  }
  store_one(args.output + index, total * normalizer(sum, true));
  if (index == row * width) store_one(args.state + 2 * row, max), store_one(args.state + (2 * row + 1), sum);
}

}  // namespace ops
