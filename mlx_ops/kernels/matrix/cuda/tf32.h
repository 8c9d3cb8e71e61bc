// Products of floats with mma.sync, to the accuracy of float32. Either operand may be of a half type.
//
// The matrix units keep 11 bits of an operand. That holds a half type exactly, but a float is split
// into a high and a low part, and up to three products are summed. The order of a sum's terms is
// free, so a lane supplies two adjacent columns where the instruction expects two that lie four apart.
#pragma once

#include "fragments.h"

namespace ops {

enum { INDEPENDENT_SIMDGROUPS = true };

// N values of a type T, which are given as floats.
template <typename T, int N>
struct SplitOperand {
  enum { HAS_LOW = sizeof(T) == 4 };
  uint high[N], low[N];

  inline SplitOperand(const float (&values)[N]) {
    UNROLL
    for (int i = 0; i < N; ++i) {
      high[i] = __float_as_uint(values[i]), low[i] = 0;
      if (!HAS_LOW) continue;
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(high[i]) : "f"(values[i]));
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(low[i]) : "f"(values[i] - __uint_as_float(high[i])));
    }
  }
};

inline void mma(float (&d)[4], const uint (&a)[4], const uint (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// The matrix units round their sums towards zero, so the running total is kept outside them.
template <typename A, typename B>
inline void accumulate(float (&total)[2][2], const A& a, const B& b) {
  float sum[4] = {};
  if (A::HAS_LOW) mma(sum, a.low, b.high);
  if (B::HAS_LOW) mma(sum, a.high, b.low);
  mma(sum, a.high, b.high);
  UNROLL
  for (int i = 0; i < 4; ++i) total[i / 2][i % 2] += sum[i];
}

// Two adjacent elements of a row of a tile.
template <typename Tile>
inline void load_pair(float (&to)[2], Tile tile, int row, int column) {
  tile.load_pair(row, column, to);
}

template <typename Tile>
inline void load_pair(float (&to)[2], Transposed<Tile> view, int row, int column) {
  to[0] = *view.tile.pointer(column, row), to[1] = *view.tile.pointer(column + 1, row);
}

// Adds the products of 8 columns of the left operand, from `first` on. The lane gives its two rows' pairs.
template <typename T, int N, typename Right>
inline void add_step(Accumulator<N>& c, const float (&upper)[2], const float (&lower)[2], Right b, int first,
                     Place place) {
  const SplitOperand<T, 4> left({upper[0], lower[0], upper[1], lower[1]});
  UNROLL
  for (int i = 0; i < N / 8; ++i) {
    float right[2];
    load_pair(right, transposed(b), 8 * i + (place.lane >> 2), first + lane_column(place));
    accumulate(c.at[i], left, SplitOperand<typename Right::Element, 2>(right));
  }
}

template <int N, typename Left, typename Right>
inline void multiply_add(Accumulator<N>& c, const Left& a, Right b, Place place) {
  static_assert(int(Left::COLUMNS) == int(Right::ROWS) && Right::COLUMNS == N, "the shapes do not match");
  // A narrow product needs several steps in flight. Unrolling a wide one would only swell the code.
  constexpr int STEPS = N * Right::ROWS <= 1024 ? 8 : 1;
#pragma unroll STEPS
  for (int k = 0; k < Right::ROWS; k += 8) {
    float upper[2], lower[2];
    load_pair(upper, a, lane_row(place), k + lane_column(place));
    load_pair(lower, a, lane_row(place) + 8, k + lane_column(place));
    add_step<typename Left::Element>(c, upper, lower, b, k, place);
  }
}

template <int N, int K, typename Right>
inline void multiply_add(Accumulator<N>& c, const Accumulator<K>& a, Right b, Place place) {
  static_assert(K == Right::ROWS && Right::COLUMNS == N, "the shapes do not match");
  UNROLL
  for (int k = 0; k < K / 8; ++k) add_step<float>(c, a.at[k][0], a.at[k][1], b, 8 * k, place);
}

template <int N>
inline void finish_products(Accumulator<N>&) {}

template <typename... Results>
inline void finish_earlier_products(Results&...) {}

}  // namespace ops
