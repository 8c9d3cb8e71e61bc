// Up to 32 splits of a row that exchange their partials within one launch, so that the row stays
// on the chip and is read only once. Only CUDA takes this path, since Metal does not promise that
// one threadgroup sees another's stores. The Metal forms below let the emulator test the logic.
//
// Each split publishes its partial to a workspace, and polls for those of the others. The workspace
// is an output and starts with arbitrary contents, so every message carries a 64-bit tag that no
// other launch has used. Nothing promises that the other splits are running, so one that waits too
// long computes the missing partial itself, and gets exactly what its owner will publish.
//
// Thread-block clusters would be simpler, but are unsafe. MLX 0.32.5 reuses CUDA graphs without regard to a custom
// kernel's cluster size, and the kernel that next takes its place gives wrong results.
#pragma once

#include "split.h"

namespace ops {

// A message is 16 bytes, which are written and read as one.
struct Message {
  uint64_t payload, tag;
};

#ifdef __METAL_VERSION__
inline uint64_t fresh_tag() { return 1; }

inline void send(device uint64_t* to, Message message) { to[0] = message.payload, to[1] = message.tag; }

inline Message receive(device uint64_t* from) { return Message{from[0], from[1]}; }
#else
// An odd multiplier keeps the tags distinct, and makes them unlike any data that memory once held.
__device__ unsigned long long launches;
inline uint64_t fresh_tag() { return (atomicAdd(&launches, 1) + 1) * 0x9e3779b97f4a7c15; }

inline void send(uint64_t* to, Message message) {
  asm volatile("{ .reg .b128 m; mov.b128 m, {%1, %2}; st.relaxed.gpu.global.b128 [%0], m; }" ::"l"(to),
               "l"(message.payload), "l"(message.tag)
               : "memory");
}

inline Message receive(uint64_t* from) {
  Message message;
  asm volatile("{ .reg .b128 m; ld.relaxed.gpu.global.b128 m, [%2]; mov.b128 {%0, %1}, m; }"
               : "=l"(message.payload), "=l"(message.tag)
               : "l"(from)
               : "memory");
  return message;
}
#endif

// A small launch before each cooperative one runs this. The second word is padding.
template <typename Args>
inline void make_tag(thread const Args& args) {
  args.tag[0] = fresh_tag(), args.tag[1] = 0;
}

// One row's part of the workspace. A message carries two floats of a partial.
template <typename Accumulator>
struct Exchange {
  enum { MESSAGES = (Partials<Accumulator>::FLOATS + 1) / 2, WORDS = 2 * MESSAGES };
  enum { MAX_POLLS = 256 };  // Each takes about half a microsecond.

  device uint64_t* workspace;
  uint64_t tag;

  inline void publish(int split, Accumulator accumulator) const thread {
    float floats[WORDS] = {};
    Partials<Accumulator>::store(&floats[0], 0, accumulator);
    UNROLL
    for (int m = 0; m < MESSAGES; ++m) {
      const uint64_t payload = uint64_t(as_type<uint>(floats[2 * m + 1])) << 32 | as_type<uint>(floats[2 * m]);
      send(workspace + split * WORDS + 2 * m, Message{payload, tag});
    }
  }

  inline bool poll(int split, thread Accumulator& accumulator) const thread {
    NO_UNROLL
    for (int polls = 0; polls < MAX_POLLS; ++polls) {
      float floats[WORDS];
      bool arrived = true;
      UNROLL
      for (int m = 0; m < MESSAGES; ++m) {
        const Message message = receive(workspace + split * WORDS + 2 * m);
        floats[2 * m] = as_type<float>(uint(message.payload));
        floats[2 * m + 1] = as_type<float>(uint(message.payload >> 32));
        arrived &= message.tag == tag;
      }
      if (arrived) {
        accumulator = Partials<Accumulator>::load(&floats[0], 0);
        return true;
      }
    }
    return false;
  }

  // Publishes `accumulator` as the partial of `split`. Returns a split that is still missing, or
  // else -1 with the whole row's accumulator in its place. `shared` has room for a partial and a float.
  inline int merge(thread Accumulator& accumulator, int split, Place place, threadgroup float* shared) const thread {
    if (place.simdgroup == 0) {
      if (place.lane == split) publish(split, accumulator);
      else accumulator = Accumulator();
      const bool late = place.lane < int(place.grid_x) && place.lane != split && !poll(place.lane, accumulator);
      const float missing = simd_max(late ? float(place.lane) : -1.0f);
      accumulator.merge(AllLanes());
      if (place.lane == 0) shared[0] = missing, Partials<Accumulator>::store(shared + 1, 0, accumulator);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    accumulator = Partials<Accumulator>::load(shared + 1, 0);
    return int(shared[0]);
  }
};

template <typename Config, typename Op, typename Args>
inline void reduce_cooperatively(thread const Args& args, Place place, threadgroup uint* memory) {
  typedef typename Config::Offset Offset;
  typedef typename Op::Accumulator Accumulator;
  const RowShape<Config> shape(args.x_shape);
  const Offset number = place.split_group();
  if (number >= shape.rows) return;
  threadgroup float* partials = partials_in<Config, Op>(memory);
  threadgroup float* shared = partials + 32 * Partials<Accumulator>::FLOATS;
  const int words = place.grid_x * Exchange<Accumulator>::WORDS;
  const Exchange<Accumulator> exchange = {args.workspace + number * words, args.tag[0]};
  if (place.index() == 0) prefetch(exchange.workspace, words);

  Op op;
  Row<Config, Args> row = begin_split<Config>(args, place, shape.columns, op);
  row.use_cache(memory + Config::PARTIAL_WORDS, place);
  const typename Config::Column index = index_in_row<Config>(place, place.x);
  Accumulator accumulator = row.template accumulate<Accumulator>(index);
  merge_threadgroup(accumulator, place, partials);

  // All the splits wait for each other now, so prefetch to keep memory busy.
  const Offset each = quotient(Offset(shape.columns), Offset(place.grid_x));
  prefetch_ahead<Config>(args, place, row.start + int(place.x) * each, each, shape.rows * shape.columns);

  int missing = exchange.merge(accumulator, place.x, place, shared);
  if (missing >= 0) {
    row.cached_tiles = 0;  // The cache holds this split's own tiles.
    NO_UNROLL
    while (missing >= 0) {
      accumulator = row.template accumulate<Accumulator>(index_in_row<Config>(place, missing));
      merge_threadgroup(accumulator, place, partials);
      missing = exchange.merge(accumulator, missing, place, shared);
    }
    row.read_first_tile(index);
  }
  op.finish(args, number, accumulator, index == 0);
  row.write(args.out, op, index);
}

}  // namespace ops
