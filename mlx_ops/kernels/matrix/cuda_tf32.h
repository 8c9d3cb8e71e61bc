// Products of floats with mma.sync, to the accuracy of float32.
//
// The matrix units keep 11 bits of an operand, so each is split into a high and a low part, and
// three products are summed. The order of a sum's terms is free, so a lane supplies the two adjacent
// columns that it holds where the instruction expects two that lie four apart.
#pragma once

#include "cuda.h"

namespace ops {

enum { INDEPENDENT_SIMDGROUPS = true };

template <int N>
struct SplitOperand {
  uint high[N], low[N];

  inline SplitOperand(const float (&values)[N]) {
    UNROLL for (int i = 0; i < N; ++i) {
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
inline void accumulate(float (&total)[2][2], const SplitOperand<4>& a, const SplitOperand<2>& b) {
  float sum[4] = {};
  mma(sum, a.low, b.high);
  mma(sum, a.high, b.low);
  mma(sum, a.high, b.high);
  UNROLL for (int i = 0; i < 4; ++i) total[i / 2][i % 2] += sum[i];
}

template <int ROWS, int N, int K, int THREADS>
inline void multiply_transposed(Accumulator<N>& result, ResidentTile<float, ROWS, K, THREADS> a,
                                SharedTile<float, N, K, THREADS> b, Place place) {
  result.clear();
  NO_UNROLL for (int k = lane_column(place); k < K; k += 8) {
    const float2 upper = *(float2*)a.pointer(lane_row(place), k), lower = *(float2*)a.pointer(lane_row(place) + 8, k);
    const SplitOperand<4> left({upper.x, lower.x, upper.y, lower.y});
    UNROLL for (int i = 0; i < N / 8; ++i) {
      const float2 right = *(float2*)b.pointer(8 * i + (place.lane >> 2), k);
      accumulate(result.at[i], left, SplitOperand<2>({right.x, right.y}));
    }
  }
}

template <int N, int K, int THREADS>
inline void multiply_add(Accumulator<N>& total, const Accumulator<K>& a, SharedTile<float, K, N, THREADS> b, Place place) {
  UNROLL for (int k = 0; k < K / 8; ++k) {
    const SplitOperand<4> left({a.at[k][0][0], a.at[k][1][0], a.at[k][0][1], a.at[k][1][1]});
    UNROLL for (int i = 0; i < N / 8; ++i) {
      const int row = 8 * k + lane_column(place), column = 8 * i + (place.lane >> 2);
      accumulate(total.at[i], left, SplitOperand<2>({*b.pointer(row, column), *b.pointer(row + 1, column)}));
    }
  }
}

template <int N>
inline void finish_products(Accumulator<N>&) {}

}  // namespace ops
