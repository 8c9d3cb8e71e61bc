// The loader for quantized keys and values. It is two dequantizing loaders in one, so that they can
// share their registers and their test for alignment.
//
// On Hopper, with many queries and up to 4 bits, half the simdgroups dequantize while the others multiply.
#pragma once

#include "../matrix/dequantize.h"
#include "loaders.h"

namespace ops {

template <typename C, typename Args>
struct QuantizedLoader {
  // Staggering fetches two blocks ahead, and wider codes would then spill.
  enum { THROUGH_REGISTERS = true, STAGGERED = C::BITS <= 4 };
  static_assert(!C::SEGMENTS, "a staggered pipeline cannot skip blocks");
  typedef typename Tiles<C>::KeySized KeyTile;
  typedef typename Tiles<C>::ValueSized ValueTile;
  enum { WIDEST = int(C::KEY_COLUMNS) > int(C::VALUE_COLUMNS) ? int(C::KEY_COLUMNS) : int(C::VALUE_COLUMNS) };
  enum { RUNS = C::BLOCK * WIDEST / 32 };

  // With two stages, the products leave no registers in which to keep addresses.
  typedef QuantizedRuns<typename C::T, C::BITS, (RUNS + C::THREADS - 1) / C::THREADS, C::STAGES == 2> Runs;

  // If no thread has both keys and values, they take the same registers.
  enum { KEYS = 0, VALUES = 2 * RUNS > C::THREADS };

  Stages<C> stages;
  thread const Args& args;
  Problem<C> p;
  Runs runs[VALUES + 1];

  inline auto keys() const thread {
    return quantized<C::BITS, C::GROUP_SIZE>(key_input<1>(p, args.k, args.k_strides),
                                             key_input<1>(p, args.k_scales, args.k_scales_strides),
                                             key_input<1>(p, args.k_biases, args.k_biases_strides), C::KEY_SIZE);
  }

  inline auto values() const thread {
    return quantized<C::BITS, C::GROUP_SIZE>(key_input<1>(p, args.v, args.v_strides),
                                             key_input<1>(p, args.v_scales, args.v_scales_strides),
                                             key_input<1>(p, args.v_biases, args.v_biases_strides), C::VALUE_SIZE);
  }

  // Where there are fewer runs than threads, this gives the values to the threads without keys.
  static inline int value_index(Place place) { return uint(place.index() + C::THREADS / 2) % C::THREADS; }

  // One branch covers all the loads. A branch before each would make it wait for the one before.
  inline void fetch(int block, Place place) thread {
    if (Runs::is_aligned(keys()) && Runs::is_aligned(values())) fetch_both(true, block, place);
    else fetch_both(false, block, place);
  }

  inline void fetch_both(bool aligned, int block, Place place) thread {
    runs[KEYS].template fetch<KeyTile>(aligned, keys(), block * C::BLOCK, 0, place.index());
    runs[VALUES].template fetch<ValueTile>(aligned, values(), block * C::BLOCK, 0, value_index(place));
  }

  inline void write(int, int stage, Place place) const thread {
    runs[KEYS].write(stages.key_sized.at(stage), C::KEY_SIZE, place.index());
    runs[VALUES].write(stages.value_sized.at(stage), C::VALUE_SIZE, value_index(place));
  }
};

template <typename C, typename Args, typename Scales>
inline QuantizedLoader<C, Args> key_loader(Stages<C> stages, thread const Args& args, Problem<C> problem, Scales,
                                           Place) {
  return {stages, args, problem};
}

}  // namespace ops
