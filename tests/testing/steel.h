// MLX's own matrix tiles, unmodified from its wheel.
#pragma once

#include "mlx/backend/metal/kernels/steel/attn/mma.h"

struct Add {
  static float apply(float a, float b) { return a + b; }
};
