// The loader for matrices from mx.quantize, which dequantizes them into shared tiles.
//
// Codes of BITS bits lie end to end in 32-bit words, lowest bits first, and each GROUP_SIZE of them
// have one scale. In the affine mode they have a bias too, and an element is scale * code + bias.
// In the others, a code is a float of 4 or 8 bits, and a scale one of 8.
#pragma once

#include "loaders.h"

namespace ops {

enum { AFFINE, MXFP4, MXFP8, NVFP4 };

// Each part is a plain or a gathered matrix. `columns` counts elements, and is a multiple of 32.
template <int CODE_BITS, int GROUP_CODES, int CODE_MODE, typename Codes, typename Scales, typename Biases>
struct QuantizedMatrix {
  enum { BITS = CODE_BITS, GROUP_SIZE = GROUP_CODES, MODE = CODE_MODE };
  Codes codes;
  Scales scales;
  Biases biases;
  int columns;
  float factor;  // Outside the affine mode, it multiplies every scale.
};

template <int BITS, int GROUP_SIZE, int MODE = AFFINE, typename Codes, typename Scales, typename Biases>
inline QuantizedMatrix<BITS, GROUP_SIZE, MODE, Codes, Scales, Biases> quantized(Codes codes, Scales scales,
                                                                                Biases biases, int columns,
                                                                                float factor = 1.0f) {
  return {codes, scales, biases, columns, factor};
}

// A float of 4 bits (e2m1) over 2^14, or one of 8 bits (e4m3) over 2^8. Its bits are those of a half.
template <int BITS>
inline float small_float(uint code) {
  const uint sign = code >> (BITS - 1) & 1, magnitude = code & ((1u << (BITS - 1)) - 1);
  return float(as_type<half>(ushort(sign << 15 | magnitude << (BITS == 4 ? 9 : 7))));
}

template <typename T, int MODE>
struct ScaleOf {
  typedef uint8_t Type;
};

template <typename T>
struct ScaleOf<T, AFFINE> {
  typedef T Type;
};

// A thread's share of a quantized tile, in registers. It is PASSES runs of 32 codes, since a run
// fills whole words. Affine scales and biases have the type T.
//
// With RECOMPUTE, addresses are computed again for each block instead of staying in registers.
// ABREAST neighbouring lanes take runs of one row.
template <typename T, int BITS, int PASSES, bool RECOMPUTE, int MODE = AFFINE, int ABREAST = 1>
struct QuantizedRuns {
  enum { PACK = BITS % 4 == 0 ? 4 : BITS % 2 == 0 ? 2 : 1, PACKS = BITS / PACK };

  Pack<uint, PACK> words[PASSES][PACKS];

  // A run of nvfp4 has two groups, and `bias` holds the second one's scale.
  typename ScaleOf<T, MODE>::Type scale[PASSES], bias[PASSES];

  template <typename Matrix>
  static inline bool is_aligned(Matrix matrix) {
    return allows_wide_loads<4 * PACK>(matrix.codes.storage());
  }

  // Other lanes take neighbouring rows, and so write to different banks.
  template <typename Tile>
  static inline int row(int run) {
    return uint(run) / ABREAST % Tile::ROWS;
  }

  template <typename Tile>
  static inline int column(int run) {
    return (uint(run) / (ABREAST * Tile::ROWS) * ABREAST + uint(run) % ABREAST) * 32;
  }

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
    UNROLL
    for (int pass = 0; pass < PASSES; ++pass) {
      const int run = pass * Tile::THREADS + index, r = first_row + row<Tile>(run);
      if (is_past_the_end<Tile>(pass, run)) continue;
      const int start = minimum(first_column + column<Tile>(run), from.columns - 32);
      const int group = quotient(start, int(Matrix::GROUP_SIZE));
      UNROLL
      for (int p = 0; p < PACKS; ++p) {
        const int word = start / 32 * BITS + p * PACK;
        if (aligned) load_wide(words[pass][p], from.codes.row(r) + word);
        else gather(words[pass][p], from.codes.row(r) + word * code_stride, code_stride);
      }
      scale[pass] = from.scales.row(r)[group * from.scales.storage().column_stride];
      if (MODE == AFFINE) bias[pass] = from.biases.row(r)[group * from.biases.storage().column_stride];
      if (MODE == NVFP4) bias[pass] = from.scales.row(r)[(group + 1) * from.scales.storage().column_stride];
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

  // What multiplies small_float() for the element of a run with this number.
  inline float float_scale(int pass, int index, float factor) const thread {
    const uint code = uint(MODE == NVFP4 && index >= 16 ? bias[pass] : scale[pass]);
    const float value = MODE == NVFP4 ? 256.0f * small_float<8>(code) : as_type<float>(code << 23);
    return value * (factor * (BITS == 4 ? 16384.0f : 256.0f));
  }

  // Dequantizes the same share. The tile's first `columns` lie in the matrix, and the rest are zero.
  template <typename Tile>
  inline void write(Tile to, int columns, int index, float factor = 1.0f) const thread {
    if (RECOMPUTE) index = not_hoisted(index);
    UNROLL
    for (int pass = 0; pass < PASSES; ++pass) {
      const int run = pass * Tile::THREADS + index;
      if (is_past_the_end<Tile>(pass, run)) continue;
      const bool exists = columns >= Tile::COLUMNS || column<Tile>(run) < columns;
      const float slope = exists ? float(scale[pass]) * (1 << BITS) : 0.0f;
      const float offset = exists && MODE == AFFINE ? float(bias[pass]) - slope : 0.0f;
      UNROLL
      for (int start = 0; start < 32; start += Tile::CHUNK) {
        if (MODE == AFFINE && BITS == 4 && Tile::PAIRS_OF_HALVES) {
          to.store_nibbles(row<Tile>(run), column<Tile>(run) + start, word(pass, start / 8),
                           exists ? float(scale[pass]) : 0.0f, exists ? float(bias[pass]) : 0.0f);
          continue;
        }
        const float multiplier = MODE == AFFINE ? 0.0f : float_scale(pass, start, exists ? factor : 0.0f);
        float values[Tile::CHUNK];
        UNROLL
        for (int i = 0; i < Tile::CHUNK; ++i) {
          const int bit = (start + i) * BITS;
          if (MODE == AFFINE) values[i] = fma(fraction(pass, start + i), slope, offset);
          else values[i] = multiplier * small_float<BITS>(word(pass, bit / 32) >> bit % 32);
        }
        to.store_chunk(row<Tile>(run), column<Tile>(run) + start, values);
      }
    }
  }
};

// A loader as in loaders.h. Its blocks must start at multiples of 32 columns.
template <typename Tiles, typename Matrix>
struct DequantizingLoader {
  typedef typename Tiles::Tile Tile;
  enum { THROUGH_REGISTERS = true, STAGGERED = false };
  enum { PASSES = (Tile::ROWS * Tile::COLUMNS / 32 + Tile::THREADS - 1) / Tile::THREADS };
  typedef QuantizedRuns<typename Tile::Element, Matrix::BITS, PASSES, false, Matrix::MODE, Tile::COLUMNS % 64 ? 1 : 2>
      Runs;
  Tiles tiles;
  Matrix matrix;
  Walk walk;
  Runs runs;

  inline void fetch(int block, Place place) thread {
    runs.template fetch<Tile>(Runs::is_aligned(matrix), matrix, walk.row(block), walk.column(block), place.index());
  }

  inline void write(int block, int stage, Place place) const thread {
    runs.write(tiles.at(stage), matrix.columns - walk.column(block), place.index(), matrix.factor);
  }
};

template <typename Tiles, typename Matrix>
inline DequantizingLoader<Tiles, Matrix> dequantizing_loader(Tiles tiles, Matrix matrix, Walk walk) {
  return {tiles, matrix, walk};
}

}  // namespace ops
