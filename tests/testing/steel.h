// MLX's own matrix tiles, unmodified from its wheel, after the parts of Metal's library that they name.
#pragma once

typedef metal::vec<short, 2> short2;
typedef metal::vec<int, 2> int2;
typedef metal::vec<ulong, 2> ulong2;
typedef metal::vec<ulong, 3> ulong3;

// clang makes a vector from braces, where Metal also takes parentheses.
#define int2(x, y) int2{int(x), int(y)}
#define short2(x, y) short2{short(x), short(y)}
#define ulong2(...) ulong2{__VA_ARGS__}
#define ulong3(...) ulong3{__VA_ARGS__}

namespace metal {
template <bool B> struct bool_constant { static constexpr constant bool value = B; };
template <typename T> struct is_integral : bool_constant<__is_integral(T)> {};
template <typename T> using remove_cv_t = __remove_cv(T);
}  // namespace metal

#include "mlx/backend/metal/kernels/steel/attn/mma.h"

struct Add {
  static float apply(float a, float b) { return a + b; }
};
