// The loader for matrices from mx.quantize, which dequantizes them into shared tiles.
//
// An element is scale * code + bias. Codes of BITS bits lie end to end in 32-bit words, lowest
// bits first, and each GROUP_SIZE of them have one scale and one bias.
#pragma once

#include "loaders.h"

namespace ops {

// Each part is a plain or a gathered matrix. `columns` counts elements, and is a multiple of 32.
template <int CODE_BITS, int GROUP_CODES, typename Codes, typename Scales, typename Biases>
struct QuantizedMatrix {
  enum { BITS = CODE_BITS, GROUP_SIZE = GROUP_CODES };
  Codes codes;
  Scales scales;
  Biases biases;
  int columns;
};

template <int BITS, int GROUP_SIZE, typename Codes, typename Scales, typename Biases>
inline QuantizedMatrix<BITS, GROUP_SIZE, Codes, Scales, Biases> quantized(Codes codes, Scales scales, Biases biases, int columns) {
  return {codes, scales, biases, columns};
}

// A thread's share of a quantized tile, in registers. It is PASSES runs of 32 codes, since a run
// fills whole words and lies in one group. Scales and biases have the type T.
//
// With RECOMPUTE, addresses are computed again for each block instead of staying in registers.
template <typename T, int BITS, int PASSES, bool RECOMPUTE>
struct QuantizedRuns {
  enum { PACK = BITS % 4 == 0 ? 4 : BITS % 2 == 0 ? 2 : 1, PACKS = BITS / PACK };

  Pack<uint, PACK> words[PASSES][PACKS];
  T scale[PASSES], bias[PASSES];

  template <typename Matrix>
  static inline bool is_aligned(Matrix matrix) { return allows_wide_loads<4 * PACK>(matrix.codes.storage()); }

  // Neighbouring lanes take neighbouring rows, and so write to different banks.
  template <typename Tile>
  static inline int row(int run) { return uint(run) % Tile::ROWS; }

  template <typename Tile>
  static inline int column(int run) { return uint(run) / Tile::ROWS * 32; }

  template <typename Tile>
  static inline bool is_past_the_end(int pass, int run) {
    const int runs = Tile::ROWS * Tile::COLUMNS / 32;
    return pass * Tile::THREADS >= runs || ((pass + 1) * Tile::THREADS > runs && run >= runs);
  }

  // Reads the share of thread number `index`. Rows past the end of the matrix repeat its last.
  template <typename Tile, typename Matrix>
  inline void fetch(bool aligned, Matrix from, int first_row, int first_column, int index) thread {
    if (RECOMPUTE) index = not_hoisted(index);
    const int64_t code_stride = from.codes.storage().column_stride;
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      const int run = pass * Tile::THREADS + index, r = first_row + row<Tile>(run);
      if (is_past_the_end<Tile>(pass, run)) continue;
      const int start = least(first_column + column<Tile>(run), from.columns - 32);
      const int group = quotient(start, int(Matrix::GROUP_SIZE));
      UNROLL for (int p = 0; p < PACKS; ++p) {
        const int word = start / 32 * BITS + p * PACK;
        if (aligned) load_wide(words[pass][p], from.codes.row(r) + word);
        else gather(words[pass][p], from.codes.row(r) + word * code_stride, code_stride);
      }
      scale[pass] = from.scales.row(r)[group * from.scales.storage().column_stride];
      bias[pass] = from.biases.row(r)[group * from.biases.storage().column_stride];
    }
  }

  inline uint word(int pass, int index) const thread { return element(words[pass][index / PACK], index % PACK); }

  // 1 + code / 2^BITS. Putting the code at the top of a mantissa is cheaper than converting it.
  inline float fraction(int pass, int index) const thread {
    const int at = index * BITS / 32, shift = index * BITS % 32, top = 23 - BITS;
    uint bits = shift > top ? word(pass, at) >> (shift - top) : word(pass, at) << (top - shift);
    if (shift + BITS > 32) bits |= word(pass, at + 1) << (32 - shift + top);
    return as_type<float>(and_or(bits, ((1u << BITS) - 1) << top, 0x3f800000u));
  }

  // Dequantizes the same share. The tile's first `columns` lie in the matrix, and the rest are zero.
  template <typename Tile>
  inline void write(Tile to, int columns, int index) const thread {
    if (RECOMPUTE) index = not_hoisted(index);
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      const int run = pass * Tile::THREADS + index;
      if (is_past_the_end<Tile>(pass, run)) continue;
      const bool exists = columns >= Tile::COLUMNS || column<Tile>(run) < columns;
      const float slope = exists ? float(scale[pass]) * (1 << BITS) : 0.0f;
      const float offset = exists ? float(bias[pass]) - slope : 0.0f;
      UNROLL for (int start = 0; start < 32; start += Tile::CHUNK) {
        float values[Tile::CHUNK];
        UNROLL for (int i = 0; i < Tile::CHUNK; ++i) values[i] = fma(fraction(pass, start + i), slope, offset);
        to.store_chunk(row<Tile>(run), column<Tile>(run) + start, values);
      }
    }
  }
};

// The runs that each thread must take to cover a tile.
template <typename Tile>
struct RunsPerThread {
  enum { COUNT = (Tile::ROWS * Tile::COLUMNS / 32 + Tile::THREADS - 1) / Tile::THREADS };
};

// A loader as in loaders.h. Its blocks must start at multiples of 32 columns.
template <typename Tile, int STAGES, typename Matrix>
struct DequantizingLoader {
  enum { THROUGH_REGISTERS = true, STAGGERED = false };
  typedef QuantizedRuns<typename Tile::Element, Matrix::BITS, RunsPerThread<Tile>::COUNT, false> Runs;
  StagedTiles<Tile, STAGES> tiles;
  Matrix matrix;
  Walk walk;
  Runs runs;

  inline void fetch(int block, Place place) thread {
    runs.template fetch<Tile>(Runs::is_aligned(matrix), matrix, walk.row(block), walk.column(block), place.index());
  }

  inline void write(int block, int stage, Place place) const thread {
    runs.write(tiles.at(stage), matrix.columns - walk.column(block), place.index());
  }
};

template <typename Tile, int STAGES, typename Matrix>
inline DequantizingLoader<Tile, STAGES, Matrix> dequantizing_loader(StagedTiles<Tile, STAGES> tiles, Matrix matrix, Walk walk) {
  return {tiles, matrix, walk};
}

}  // namespace ops
