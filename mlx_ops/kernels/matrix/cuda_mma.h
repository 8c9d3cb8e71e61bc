// Products of half types with mma.sync, for compute capability 8 and later.
#pragma once

#include "cuda.h"

namespace ops {

enum { INDEPENDENT_SIMDGROUPS = true };

#define DEFINE_MMA(T, type)                                                                          \
  inline void mma(T, float (&d)[2][2], const uint (&a)[4], uint b0, uint b1) {                       \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                               \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                            \
        : "+f"(d[0][0]), "+f"(d[0][1]), "+f"(d[1][0]), "+f"(d[1][1])                                 \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                             \
  }
DEFINE_MMA(half, "f16")
DEFINE_MMA(bfloat, "bf16")

// Each of these reads four fragments. Lanes 8 * j to 8 * j + 7 give the addresses of the rows of fragment j.
inline void load_fragments(uint (&to)[4], uint address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
}

inline void load_transposed_fragments(uint (&to)[4], uint address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
}

template <typename T, int ROWS, int N, int K, int THREADS>
inline void multiply_transposed(Accumulator<N>& result, ResidentTile<T, ROWS, K, THREADS> a,
                                SharedTile<T, N, K, THREADS> b, Place place) {
  const uint row = place.lane & 15, chunk = place.lane >> 4;
  result.clear();
  UNROLL for (int k = 0; k < K / 16; ++k) {
    uint left[4], right[4];
    load_fragments(left, a.address(row, 2 * k + chunk) + place.simdgroup * 16 * 128);
    UNROLL for (int i = 0; i < N / 16; ++i) {
      load_fragments(right, b.address(row, 2 * k + chunk) + i * 16 * 128);
      mma(T(), result.at[2 * i], left, right[0], right[2]);
      mma(T(), result.at[2 * i + 1], left, right[1], right[3]);
    }
  }
}

template <typename T, int N, int K, int THREADS>
inline void multiply_add(Accumulator<N>& total, const Accumulator<K>& a, SharedTile<T, K, N, THREADS> b, Place place) {
  const uint row = place.lane & 15, chunk = place.lane >> 4;
  const HalfOperand<T, K> left(a);
  UNROLL for (int k = 0; k < K / 16; ++k) {
    UNROLL for (int i = 0; i < N / 16; ++i) {
      uint right[4];
      load_transposed_fragments(right, b.address(row, 2 * i + chunk) + k * 16 * 128);
      mma(T(), total.at[2 * i], left.word[k], right[0], right[1]);
      mma(T(), total.at[2 * i + 1], left.word[k], right[2], right[3]);
    }
  }
}

template <int N>
inline void finish_products(Accumulator<N>&) {}

}  // namespace ops
