// Products of half types with wgmma, for compute capability 9 alone.
//
// Four simdgroups, a warpgroup, make each product together. It runs in the background and reads
// tiles straight from threadgroup memory. A lane holds the same elements as with mma.sync.
#pragma once

#include "fragments.h"

namespace ops {

enum { INDEPENDENT_SIMDGROUPS = false };

// An instruction of N columns names each of its N / 2 accumulator registers.
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_32 NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_48 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_64 NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_128                                                                    \
  NAMES_64                                                                           \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define REGISTERS_8(i) "+f"(d[i][0][0]), "+f"(d[i][0][1]), "+f"(d[i][1][0]), "+f"(d[i][1][1])
#define REGISTERS_16(i) REGISTERS_8(i), REGISTERS_8(i + 1)
#define REGISTERS_32(i) REGISTERS_16(i), REGISTERS_16(i + 2)
#define REGISTERS_48(i) REGISTERS_32(i), REGISTERS_16(i + 4)
#define REGISTERS_64(i) REGISTERS_32(i), REGISTERS_32(i + 4)
#define REGISTERS_128(i) REGISTERS_64(i), REGISTERS_64(i + 8)

template <typename T, int N>
struct Wgmma;

// d = a x b, added to d if ADD. The left operand is a descriptor or registers. An operand is TRANSPOSED
// if its tile's rows, not its columns, run along the sum. The macro's last seven arguments name the
// instruction's operands that follow the accumulator.
#define DEFINE_WGMMA_OF(T, type, N, x0, x1, x2, x3, x4, x5, x6)                                        \
  template <>                                                                                          \
  struct Wgmma<T, N> {                                                                                 \
    template <int ADD, int A_TRANSPOSED, int B_TRANSPOSED>                                             \
    static inline void run(float (*d)[2][2], uint64_t a, uint64_t b) {                                 \
      asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." type "." type " {" NAMES_##N      \
                   "}, " x0 ", " x1 ", " x2 ", 1, 1, " x3 ", " x4 ";"                                  \
                   : REGISTERS_##N(0)                                                                  \
                   : "l"(a), "l"(b), "n"(ADD), "n"(A_TRANSPOSED), "n"(B_TRANSPOSED));                  \
    }                                                                                                  \
    template <int ADD, int, int B_TRANSPOSED>                                                          \
    static inline void run(float (*d)[2][2], const uint (&a)[4], uint64_t b) {                         \
      asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." type "." type " {" NAMES_##N      \
                   "}, {" x0 ", " x1 ", " x2 ", " x3 "}, " x4 ", " x5 ", 1, 1, " x6 ";"                \
                   : REGISTERS_##N(0)                                                                  \
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(ADD), "n"(B_TRANSPOSED)); \
    }                                                                                                  \
  };
#define DEFINE_WGMMA(...) DEFINE_WGMMA_OF(half, "f16", __VA_ARGS__) DEFINE_WGMMA_OF(bfloat, "bf16", __VA_ARGS__)
DEFINE_WGMMA(16, "%8", "%9", "%10", "%11", "%12", "%13", "%14")
DEFINE_WGMMA(32, "%16", "%17", "%18", "%19", "%20", "%21", "%22")
DEFINE_WGMMA(48, "%24", "%25", "%26", "%27", "%28", "%29", "%30")
DEFINE_WGMMA(64, "%32", "%33", "%34", "%35", "%36", "%37", "%38")
DEFINE_WGMMA(128, "%64", "%65", "%66", "%67", "%68", "%69", "%70")

// The low word of a descriptor of the part of a tile that starts `offset` bytes in: its address, and
// the distance between panels, in units of 16 bytes. Without clusters, an address has no high bits to clear.
template <typename Tile>
inline uint location(Tile tile, uint offset) {
  return tile.address(0, 0) / 16 + (Tile::PANEL_BYTES / 16 << 16) + offset / 16;
}

// The high word says that groups of 8 rows lie 1024 bytes apart, and that rows are swizzled over 128 bytes.
inline uint64_t descriptor(uint location) { return uint64_t(1024 / 16 | 1 << 30) << 32 | location; }

// Keeps the compiler from moving any use of the accumulator across this point.
template <int N>
inline void pin(Accumulator<N>& accumulator) {
  EACH_ELEMENT(N, i, r, c) asm volatile("" : "+f"(accumulator.at[i][r][c])::"memory");
}

inline void begin_batch() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void end_batch() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// An operand whose columns run along the sum. step(row, k) is 16 of those columns, from a row on.
template <typename Tile>
struct Operand {
  enum { TRANSPOSED = false };
  uint start;

  inline Operand(Tile tile, uint first_row) : start(location(tile, first_row * 128)) {}
  inline uint64_t step(int row, int k) const { return descriptor(start + Tile::offset(row, 2 * k) / 16); }
};

// Here a row is a multiple of 64, and so starts a panel.
template <typename Tile>
struct Operand<Transposed<Tile>> {
  enum { TRANSPOSED = true };
  uint start;

  inline Operand(Transposed<Tile> view, uint first_row)
      : start(location(view.tile, first_row / 64 * Tile::PANEL_BYTES)) {}
  inline uint64_t step(int row, int k) const { return descriptor(start + Tile::offset(16 * k, row / 8) / 16); }
};

template <typename T, int K>
struct Operand<HalfOperand<T, K>> {
  enum { TRANSPOSED = false };
  HalfOperand<T, K> rounded;

  inline const uint (&step(int, int k) const)[4] { return rounded.word[k]; }
};

// The warpgroup's 64 rows of a left operand. A lone warpgroup knows those without a shuffle.
template <typename T, typename Tile>
inline Operand<Tile> left_operand(const Tile& a, Place place) {
  return {a, Tile::ROWS <= 64 && Tile::THREADS == 128 ? 0 : same_in_all_lanes(place.simdgroup / 4) * 64u};
}

template <typename T, int K>
inline Operand<HalfOperand<T, K>> left_operand(const Accumulator<K>& a, Place) {
  Operand<HalfOperand<T, K>> left = {as_half_operand<T>(a)};
  UNROLL
  for (int i = 0; i < K / 4; ++i) asm volatile("" : "+r"(left.rounded.word[i / 4][i % 4])::"memory");
  return left;
}

// Runs step k on the columns from FIRST on, with the widest instructions that fit.
template <typename T, bool ADD, int FIRST, int N, typename Left, typename Right>
inline void run_step(Accumulator<N>& c, const Left& a, Right b, int k) {
  constexpr int WIDTH = N - FIRST >= 128 ? 128 : N - FIRST >= 64 ? 64 : N - FIRST;
  Wgmma<T, WIDTH>::template run<ADD, Left::TRANSPOSED, Right::TRANSPOSED>(c.at + FIRST / 8, a.step(0, k),
                                                                          b.step(FIRST, k));
  if constexpr (FIRST + WIDTH < N) run_step<T, ADD, FIRST + WIDTH>(c, a, b, k);
}

template <bool ADD, int N, typename Left, typename Right>
inline void start_product(Accumulator<N>& c, const Left& a, Right b, Place place) {
  static_assert(int(Left::COLUMNS) == int(Right::ROWS) && Right::COLUMNS == N, "the shapes do not match");
  typedef typename Right::Element T;
  const auto left = left_operand<T>(a, place);
  const Operand<decltype(transposed(b))> right(transposed(b), 0);
  if (ADD) pin(c);
  begin_batch();
  run_step<T, ADD, 0>(c, left, right, 0);
  UNROLL
  for (int k = 1; k < Right::ROWS / 16; ++k) run_step<T, true, 0>(c, left, right, k);
  end_batch();
}

template <int N, typename Left, typename Right>
inline void multiply_add(Accumulator<N>& c, const Left& a, Right b, Place place) {
  start_product<true>(c, a, b, place);
}

template <int N, typename Left, typename Right>
inline void multiply(Accumulator<N>& c, const Left& a, Right b, Place place) {
  start_product<false>(c, a, b, place);
}

template <int N>
inline void finish_products(Accumulator<N>& result) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(result);
}

template <typename... Results>
inline void finish_earlier_products(Results&... results) {
  asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
  (pin(results), ...);
}

}  // namespace ops
