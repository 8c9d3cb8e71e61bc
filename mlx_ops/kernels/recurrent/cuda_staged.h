// The operations that chunk.h lists, through threadgroup memory, for CUDA's units for half types.
// The columns of a block are a multiple of 8, and products have BLOCK_ROWS rows.
#pragma once

#include "chunk.h"

namespace ops {

enum { STAGED = true };

template <typename C, int N>
struct Input {
  typedef SharedTile<typename C::T, BLOCK_ROWS, N, C::THREADS> Tile;
  enum { WORDS = Tile::WORDS, STEP = C::THREADS / 8 };

  template <typename Block>
  static inline void start_load(uint* memory, Block from, Place place) {
    const Tile tile = {memory};
    if (from.column_stride != 1 || (size_t(from.base) | from.row_stride * 2) % 16 != 0) {
      NO_UNROLL
      for (uint index = place.index(); index < BLOCK_ROWS * N; index += C::THREADS) {
        *tile.pointer(index / N, index % N) = typename C::T(from.at(index / N, index % N));
      }
      return;
    }
    const uint row = uint(place.index()) / 8, first = uint(place.index()) % 8 * 8;
    const uint64_t rows = from.rows >> row;
    auto line = from.base + (row * from.row_stride + first);
    UNROLL
    for (int pass = 0; pass < BLOCK_ROWS; pass += STEP, line += STEP * from.row_stride) {
      UNROLL
      for (int panel = 0; panel < N; panel += 64) {
        const bool exists = (rows >> pass & 1) && int(first) + panel < from.columns;
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(tile.address(row, first / 8) +
                                                                           Tile::offset(pass, panel / 8)),
                     "l"(line + panel), "r"(exists ? 16 : 0)
                     : "memory");
      }
    }
  }

  template <typename Block>
  static inline Tile at(uint* memory, Block) {
    return {memory};
  }
};

template <int N>
struct Floats {
  enum { WORDS = 256 };  // Tiles start at multiples of this.

  static inline void start_load(uint* memory, const float* from, Place place) {
    const uint first = 4 * place.index(), address = __cvta_generic_to_shared(memory + first);
    if (first < N)
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from + first) : "memory");
  }

  static inline const float* at(uint* memory, const float*) { return (const float*)memory; }
};

// The two halves come to it from different places in the code.
inline void meet_helpers() { asm volatile("barrier.sync 0;" ::: "memory"); }

// The fence also waits for the thread's own loads and stores, so the helpers must not run it.
inline void see_loaded_tiles() {
#if __CUDA_ARCH__ == 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// The address that a lane gives for the four fragments at[i..i + 1][0..1], if the tile holds their transpose.
template <typename Tile>
inline uint transposed_address(Tile tile, int i, Place place) {
  return tile.address((place.lane & 7) + (place.lane >> 4) * 8, 2 * place.simdgroup + (place.lane >> 3 & 1)) +
         8 * i * 128;
}

template <typename Tile>
inline void load_transposed(Accumulator<CHUNK_TOKENS>& to, Tile from, Place place) {
  UNROLL
  for (int i = 0; i < CHUNK_TOKENS / 8; i += 2) {
    Pack<typename Tile::Element, 8> pack;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pack.word[0]), "=r"(pack.word[1]), "=r"(pack.word[2]), "=r"(pack.word[3])
                 : "r"(transposed_address(from, i, place))
                 : "memory");
    UNROLL
    for (int k = 0; k < 8; ++k) to.at[i + k / 4][k / 2 % 2][k % 2] = element(pack, k);
  }
}

template <typename C, typename Matrix>
inline void put_transposed(const Accumulator<CHUNK_TOKENS>& from, Matrix, uint* memory, Place place) {
  const typename Input<C, CHUNK_TOKENS>::Tile tile = {memory};
#if __CUDA_ARCH__ >= 900
  const HalfOperand<typename C::T, CHUNK_TOKENS> rounded(from);
  UNROLL
  for (int k = 0; k < CHUNK_TOKENS / 16; ++k) {
    const uint(&word)[4] = rounded.word[k];
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     transposed_address(tile, 2 * k, place)),
                 "r"(word[0]), "r"(word[1]), "r"(word[2]), "r"(word[3])
                 : "memory");
  }
#else
  EACH_ELEMENT(CHUNK_TOKENS, i, r, c)
    *tile.pointer(8 * i + lane_column(place) + c, lane_row(place) + 8 * r) = from.at[i][r][c];
#endif
}

template <typename C, int N, typename Matrix>
inline void put_rows(const Accumulator<N>& from, Matrix, uint* memory, Place place) {
  const typename Input<C, N>::Tile tile = {memory};
#if __CUDA_ARCH__ >= 900
  const HalfOperand<typename C::T, N> rounded(from);
  UNROLL
  for (int k = 0; k < N / 16; ++k) {
    const uint(&word)[4] = rounded.word[k],
          address = tile.address(16 * place.simdgroup + (place.lane & 15), 2 * k + (place.lane >> 4));
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(word[0]),
                 "r"(word[1]), "r"(word[2]), "r"(word[3])
                 : "memory");
  }
#else
  EACH_ELEMENT(N, i, r, c)
    if (c == 0) tile.store_pair(lane_row(place) + 8 * r, lane_column(place) + 8 * i, from.at[i][r]);
#endif
}

template <typename C, int N, typename Matrix>
inline void flush(Matrix to, uint* memory, Place place) {
  typedef typename Input<C, N>::Tile Tile;
  enum { STEP = Input<C, N>::STEP };
  const int row = uint(place.index()) / 8, first = uint(place.index()) % 8 * 8;
  const char* from = (const char*)memory + Tile::offset(row, first / 8);
  auto line = to.base + (row * to.outer_stride + first);
  UNROLL
  for (int pass = 0; pass < BLOCK_ROWS; pass += STEP, line += STEP * to.outer_stride) {
    UNROLL
    for (int panel = 0; panel < N; panel += 64) {
      const uint4 chunk = *(const uint4*)(from + Tile::offset(pass, panel / 8));
      if (row + pass < to.rows && first + panel < to.columns()) *(uint4*)(line + panel) = chunk;
    }
  }
}

}  // namespace ops
