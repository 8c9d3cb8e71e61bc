// With half types and plain scores, the backward pass gets a probability's logarithm from one fma, which
// scales a product and subtracts its row's logsumexp. That is as exact as the logsumexp's last bit. So a row
// with a large max first rounds its scores and subtracts that max, as the forward pass does.
#pragma once

#include "../../common/online_softmax.h"

namespace ops {

template <typename C>
inline bool fuses_scale() {
  return sizeof(typename C::T) == 2 && !C::CAPPED && !C::ADDITIVE;
}

inline bool is_large(float max) { return fabs(max) > 256.0f; }

}  // namespace ops
