// Products of half types with mma.sync, for compute capability 8 and later.
#pragma once

#include "fragments.h"

namespace ops {

enum { INDEPENDENT_SIMDGROUPS = true };

#define DEFINE_MMA(T, type)                                                   \
  inline void mma(T, float (&d)[2][2], const uint(&a)[4], uint b0, uint b1) { \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                \
        ".f32 "                                                               \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"     \
        : "+f"(d[0][0]), "+f"(d[0][1]), "+f"(d[1][0]), "+f"(d[1][1])          \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));      \
  }
DEFINE_MMA(half, "f16")
DEFINE_MMA(bfloat, "bf16")

// Each of these reads four fragments. Lanes 8 * j to 8 * j + 7 give the addresses of the rows of fragment j.
inline void load_fragments(uint (&to)[4], uint address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(address)
               : "memory");
}

inline void load_transposed_fragments(uint (&to)[4], uint address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(address)
               : "memory");
}

// The four fragments of the 16 x 16 block of a tile at this row and column: the upper left, the lower
// left, the upper right and the lower right.
template <typename Tile>
inline void load_block(uint (&to)[4], Tile tile, int row, int column, Place place) {
  load_fragments(to, tile.address(place.lane & 15, column / 8 + (place.lane >> 4)) + row * 128);
}

template <typename Tile>
inline void load_block(uint (&to)[4], Transposed<Tile> view, int row, int column, Place place) {
  const uint line = (place.lane & 7) + (place.lane >> 4) * 8, chunk = row / 8 + (place.lane >> 3 & 1);
  load_transposed_fragments(to, view.tile.address(line, chunk) + column * 128);
}

// Block k of the simdgroup's rows of a left operand.
template <typename Tile>
inline void load_left(uint (&to)[4], Tile a, int k, Place place) {
  load_block(to, a, 16 * place.simdgroup, 16 * k, place);
}

template <typename T, int K>
inline void load_left(uint (&to)[4], const HalfOperand<T, K>& a, int k, Place) {
  UNROLL
  for (int i = 0; i < 4; ++i) to[i] = a.word[k][i];
}

// The instruction takes the fragments of the right operand transposed.
template <int N, typename Left, typename Right>
inline void multiply_add(Accumulator<N>& c, const Left& a, Right b, Place place) {
  typedef typename Right::Element T;
  static_assert(int(Left::COLUMNS) == int(Right::ROWS) && Right::COLUMNS == N, "the shapes do not match");
  const auto operand = as_half_operand<T>(a);
  UNROLL
  for (int k = 0; k < Right::ROWS / 16; ++k) {
    uint left[4], right[4];
    load_left(left, operand, k, place);
    UNROLL
    for (int i = 0; i < N / 16; ++i) {
      load_block(right, transposed(b), 16 * i, 16 * k, place);
      mma(T(), c.at[2 * i], left, right[0], right[2]);
      mma(T(), c.at[2 * i + 1], left, right[1], right[3]);
    }
  }
}

template <int N>
inline void finish_products(Accumulator<N>&) {}

template <typename... Results>
inline void finish_earlier_products(Results&...) {}

}  // namespace ops
