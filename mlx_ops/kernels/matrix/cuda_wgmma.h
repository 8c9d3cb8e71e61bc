// Products of half types with wgmma, for compute capability 9 alone.
//
// Four simdgroups, a warpgroup, make each product together. It runs in the background and reads
// tiles straight from threadgroup memory. A lane holds the same elements as with mma.sync.
#pragma once

#include "cuda.h"

namespace ops {

enum { INDEPENDENT_SIMDGROUPS = false };

// An instruction of N columns names each of its N / 2 accumulator registers.
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_32 NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_48 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_64 NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_128                                                                            \
  NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
           ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define REGISTERS_8(i) "+f"(d[i][0][0]), "+f"(d[i][0][1]), "+f"(d[i][1][0]), "+f"(d[i][1][1])
#define REGISTERS_16(i) REGISTERS_8(i), REGISTERS_8(i + 1)
#define REGISTERS_32(i) REGISTERS_16(i), REGISTERS_16(i + 2)
#define REGISTERS_48(i) REGISTERS_32(i), REGISTERS_16(i + 4)
#define REGISTERS_64(i) REGISTERS_32(i), REGISTERS_32(i + 4)
#define REGISTERS_128(i) REGISTERS_64(i), REGISTERS_64(i + 8)

template <typename T, int N>
struct Wgmma;

// The first form is d = a x transposed b, added to d if ADD. The second is d += a x b, with a in
// registers. The last five arguments name the operands that follow the accumulator.
#define DEFINE_WGMMA_OF(T, type, N, x0, x1, x2, x3, x4)                                        \
  template <>                                                                                  \
  struct Wgmma<T, N> {                                                                         \
    template <int ADD>                                                                         \
    static inline void transposed(float (*d)[2][2], uint64_t a, uint64_t b) {                  \
      asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." type "." type             \
                   " {" NAMES_##N "}, " x0 ", " x1 ", " x2 ", 1, 1, 0, 0;"                     \
                   : REGISTERS_##N(0) : "l"(a), "l"(b), "n"(ADD));                             \
    }                                                                                          \
    static inline void add(float (*d)[2][2], const uint (&a)[4], uint64_t b) {                 \
      asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." type "." type             \
                   " {" NAMES_##N "}, {" x0 ", " x1 ", " x2 ", " x3 "}, " x4 ", 1, 1, 1, 1;"   \
                   : REGISTERS_##N(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));   \
    }                                                                                          \
  };
#define DEFINE_WGMMA(...) DEFINE_WGMMA_OF(half, "f16", __VA_ARGS__) DEFINE_WGMMA_OF(bfloat, "bf16", __VA_ARGS__)
DEFINE_WGMMA(16, "%8", "%9", "%10", "%11", "%12")
DEFINE_WGMMA(32, "%16", "%17", "%18", "%19", "%20")
DEFINE_WGMMA(48, "%24", "%25", "%26", "%27", "%28")
DEFINE_WGMMA(64, "%32", "%33", "%34", "%35", "%36")
DEFINE_WGMMA(128, "%64", "%65", "%66", "%67", "%68")

// Describes the part of a tile that starts `offset` bytes in. The low word holds its address and
// the distance between panels, in units of 16 bytes. The high word says that groups of 8 rows lie
// 1024 bytes apart, and that rows are swizzled over 128 bytes.
template <typename Tile>
inline uint64_t descriptor(Tile tile, uint offset) {
  const uint low = (tile.address(0, 0) & 0x3ffff) / 16 + (Tile::PANEL_BYTES / 16 << 16) + offset / 16;
  return uint64_t(1024 / 16 | 1 << 30) << 32 | low;
}

// Keeps the compiler from moving any use of the accumulator across this point.
template <int N>
inline void pin(Accumulator<N>& accumulator) {
  EACH_ELEMENT(N, i, r, c) asm volatile("" : "+f"(accumulator.at[i][r][c])::"memory");
}

inline void begin_batch() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void end_batch() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <typename T, int ROWS, int N, int K, int THREADS>
inline void multiply_transposed(Accumulator<N>& result, ResidentTile<T, ROWS, K, THREADS> a,
                                SharedTile<T, N, K, THREADS> b, Place place) {
  // The shuffle tells the compiler that all lanes have the same value.
  const uint own_rows = __shfl_sync(~0u, place.simdgroup / 4, 0) * 64 * 128;
  begin_batch();
  Wgmma<T, N>::template transposed<0>(result.at, descriptor(a, own_rows), descriptor(b, 0));
  UNROLL for (int chunk = 2; chunk < K / 8; chunk += 2) {
    Wgmma<T, N>::template transposed<1>(result.at, descriptor(a, own_rows + a.offset(0, chunk)),
                                        descriptor(b, b.offset(0, chunk)));
  }
  end_batch();
}

// Covers the columns from FIRST on with the widest instructions that fit.
template <int FIRST, typename T, int N, int K, int THREADS>
inline void add_to_columns(Accumulator<N>& total, const uint (&a)[4], SharedTile<T, K, N, THREADS> b, int row) {
  constexpr int WIDTH = N - FIRST >= 128 ? 128 : N - FIRST >= 64 ? 64 : N - FIRST;
  Wgmma<T, WIDTH>::add(total.at + FIRST / 8, a, descriptor(b, b.offset(row, FIRST / 8)));
  if constexpr (FIRST + WIDTH < N) add_to_columns<FIRST + WIDTH>(total, a, b, row);
}

template <typename T, int N, int K, int THREADS>
inline void multiply_add(Accumulator<N>& total, const Accumulator<K>& a, SharedTile<T, K, N, THREADS> b, Place) {
  HalfOperand<T, K> left(a);
  UNROLL for (int i = 0; i < K / 4; ++i) asm volatile("" : "+r"(left.word[i / 4][i % 4])::"memory");
  pin(total);
  begin_batch();
  UNROLL for (int k = 0; k < K / 16; ++k) add_to_columns<0>(total, left.word[k], b, 16 * k);
  end_batch();
}

template <int N>
inline void finish_products(Accumulator<N>& result) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(result);
}

}  // namespace ops
