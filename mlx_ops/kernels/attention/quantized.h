// The loader for keys and values from mx.quantize, which dequantizes them into the shared tiles.
//
// An element is scale * code + bias. Codes of BITS bits lie end to end in 32-bit words, lowest
// bits first, and each GROUP_SIZE of them have one scale and one bias.
#pragma once

#include "loaders.h"

namespace ops {

// A thread's share of a block. It is made of runs of 32 codes, since a run fills whole words and lies
// in one group. The block has COLUMNS columns, of which the first SIZE exist.
template <typename C, int PASSES>
struct QuantizedRuns {
  enum { PACK = C::BITS % 4 == 0 ? 4 : C::BITS % 2 == 0 ? 2 : 1, PACKS = C::BITS / PACK };

  Pack<uint, PACK> words[PASSES][PACKS];
  typename C::T scale[PASSES], bias[PASSES];

  // Neighbouring lanes take neighbouring rows, and so write to different banks.
  static inline int row(int run) { return uint(run) % C::BLOCK; }
  static inline int column(int run) { return uint(run) / C::BLOCK * 32; }

  // Beside two stages of products there are no registers to keep addresses in, so they are made again.
  static inline int afresh(int index) { return C::STAGES == 2 ? not_hoisted(index) : index; }

  template <int COLUMNS>
  static inline bool is_past_the_end(int pass, int run) {
    const int runs = C::BLOCK * COLUMNS / 32;
    return pass * C::THREADS >= runs || ((pass + 1) * C::THREADS > runs && run >= runs);
  }

  // Rows past the end repeat the last, and the mask hides them.
  template <int SIZE, int COLUMNS, typename Codes, typename Scales, typename Biases>
  inline void fetch(bool wide, Codes codes, Scales scales, Biases biases, int first, int index) thread {
    index = afresh(index);
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      const int run = pass * C::THREADS + index, key = first + row(run);
      if (is_past_the_end<COLUMNS>(pass, run)) continue;
      const int start = least(column(run), SIZE - 32), group = quotient(start, int(C::GROUP_SIZE));
      UNROLL for (int p = 0; p < PACKS; ++p) {
        const int word = start / 32 * C::BITS + p * PACK;
        if (wide) load_wide(words[pass][p], codes.row(key) + word);
        else gather(words[pass][p], codes.row(key) + word * codes.column_stride, codes.column_stride);
      }
      scale[pass] = scales.row(key)[group * scales.column_stride];
      bias[pass] = biases.row(key)[group * biases.column_stride];
    }
  }

  inline uint word(int pass, int index) const thread { return element(words[pass][index / PACK], index % PACK); }

  // 1 + code / 2^BITS. Putting the code at the top of a mantissa is cheaper than converting it.
  inline float fraction(int pass, int index) const thread {
    const int at = index * C::BITS / 32, shift = index * C::BITS % 32, top = 23 - C::BITS;
    uint bits = shift > top ? word(pass, at) >> (shift - top) : word(pass, at) << (top - shift);
    if (shift + C::BITS > 32) bits |= word(pass, at + 1) << (32 - shift + top);
    return as_type<float>(and_or(bits, ((1u << C::BITS) - 1) << top, 0x3f800000u));
  }

  template <int SIZE, int COLUMNS, typename Tile>
  inline void write(Tile to, int index) const thread {
    index = afresh(index);
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      const int run = pass * C::THREADS + index;
      if (is_past_the_end<COLUMNS>(pass, run)) continue;
      const bool exists = SIZE == COLUMNS || column(run) < SIZE;
      const float slope = exists ? float(scale[pass]) * (1 << C::BITS) : 0.0f;
      const float offset = exists ? float(bias[pass]) - slope : 0.0f;
      UNROLL for (int start = 0; start < 32; start += Tile::CHUNK) {
        float values[Tile::CHUNK];
        UNROLL for (int i = 0; i < Tile::CHUNK; ++i) values[i] = fma(fraction(pass, start + i), slope, offset);
        to.store_chunk(row(run), column(run) + start, values);
      }
    }
  }
};

template <typename C>
struct QuantizedLoader {
  enum { THROUGH_REGISTERS = true };
  enum { WIDEST = int(C::KEY_COLUMNS) > int(C::VALUE_COLUMNS) ? int(C::KEY_COLUMNS) : int(C::VALUE_COLUMNS) };
  enum { RUNS = C::BLOCK * WIDEST / 32 };
  typedef QuantizedRuns<C, (RUNS + C::THREADS - 1) / C::THREADS> Runs;

  // If no thread has both keys and values, they take the same registers.
  enum { KEYS = 0, VALUES = 2 * RUNS > C::THREADS };
  Runs runs[VALUES + 1];

  // Where there are fewer runs than threads, this gives the values to those without keys.
  static inline int value_index(Place place) { return uint(place.index() + C::THREADS / 2) % C::THREADS; }

  // One test serves all loads. A test before each would make it wait for the one before.
  template <typename Args>
  inline void fetch(thread const Args& args, Problem<C> p, int first, Place place) thread {
    const bool wide = allows_wide_loads<4 * Runs::PACK>(key_input<1>(p, args.k, args.k_strides)) &&
                      allows_wide_loads<4 * Runs::PACK>(key_input<1>(p, args.v, args.v_strides));
    if (wide) fetch_both(true, args, p, first, place);
    else fetch_both(false, args, p, first, place);
  }

  template <typename Args>
  inline void fetch_both(bool wide, thread const Args& args, Problem<C> p, int first, Place place) thread {
    runs[KEYS].template fetch<C::KEY_SIZE, C::KEY_COLUMNS>(
        wide, key_input<1>(p, args.k, args.k_strides), key_input<1>(p, args.k_scales, args.k_scales_strides),
        key_input<1>(p, args.k_biases, args.k_biases_strides), first, place.index());
    runs[VALUES].template fetch<C::VALUE_SIZE, C::VALUE_COLUMNS>(
        wide, key_input<1>(p, args.v, args.v_strides), key_input<1>(p, args.v_scales, args.v_scales_strides),
        key_input<1>(p, args.v_biases, args.v_biases_strides), first, value_index(place));
  }

  template <typename Args>
  inline void write(Stage<C> to, thread const Args&, Problem<C>, int, Place place) const thread {
    runs[KEYS].template write<C::KEY_SIZE, C::KEY_COLUMNS>(to.key_sized, place.index());
    runs[VALUES].template write<C::VALUE_SIZE, C::VALUE_COLUMNS>(to.value_sized, value_index(place));
  }
};

}  // namespace ops
