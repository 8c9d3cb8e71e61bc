// The loop under every map. Each thread takes one tile of each input, in any layout.
//
// A Map says
//   Stored, Number         the arrays' element type, and the type to compute in;
//   Offset                 an integer type that can count their elements;
//   WIDTH, PACKS           the shape of a tile;
//   PREFETCH_DISTANCE      the elements by which a prefetch runs ahead of the reads, or 0;
//   apply(args, in, out)   the function, from one element of each input to one of each output.
// All arrays have one shape, of at most four axes. The outputs are row-major.
#pragma once

#include "../common/tile.h"

namespace ops {

// The axes of an array, last first. Their number is fixed, so that every loop over them unrolls.
template <typename Offset>
struct Layout {
  enum { AXES = 4 };
  int sizes[AXES];
  int64_t strides[AXES];
  Offset size;
  bool linear;  // Element i is at i * strides[0], and finding it takes no division.

  inline void begin(Shape shape, constant const int64_t* given) thread {
    size = 1, linear = true;
    UNROLL
    for (int d = 0; d < AXES; ++d) {
      sizes[d] = 1, strides[d] = 0;
      if (d > 0 && d >= shape.rank) continue;
      sizes[d] = shape.sizes[shape.rank - 1 - d], strides[d] = given[shape.rank - 1 - d];
      linear = linear && (sizes[d] == 1 || strides[d] == size * strides[0]);
      size *= sizes[d];
    }
  }

  inline int64_t offset_of(Offset index) const thread {
    if (linear) return index * strides[0];
    int64_t offset = 0;
    UNROLL
    for (int d = 0; d < AXES - 1; ++d) {
      const Offset above = index < sizes[d] ? 0 : quotient(index, Offset(sizes[d]));
      offset += (index - above * sizes[d]) * strides[d];
      index = above;
    }
    return offset + index * strides[AXES - 1];
  }
};

template <typename T, int WIDTH, int PACKS, typename Pointer, typename Offset>
inline void load_tile(thread Tile<T, WIDTH, PACKS>& tile, Pointer array, thread const Layout<Offset>& layout,
                      Offset first, int step, int limit) {
  if (layout.linear) {
    tile.load(array + layout.offset_of(first), layout.strides[0], step, limit);
    return;
  }
  UNROLL
  for (int p = 0; p < PACKS; ++p) {
    if (p * step < limit) {
      Tile<T, WIDTH, 1> one;
      one.load(array + layout.offset_of(first + p * step), layout.strides[0], 0, 1);
      tile.packs[p] = one.packs[0];
    }
  }
}

template <typename Pointer>
struct MapInput {
  Pointer data;
  constant const int64_t* strides;
};

template <typename Map, typename Args, typename Pointer, int INPUTS, typename Output, int OUTPUTS>
inline void map_elements(thread const Args& args, Place place, Shape shape,
                         thread const MapInput<Pointer> (&inputs)[INPUTS], thread const Output (&outputs)[OUTPUTS]) {
  typedef typename Map::Offset Offset;
  typedef typename Map::Number Number;
  enum { WIDTH = Map::WIDTH, PACKS = Map::PACKS };

  // Packs can be loaded unless they would straddle the rows of some input.
  Layout<Offset> layouts[INPUTS];
  bool in_packs = true;
  UNROLL
  for (int k = 0; k < INPUTS; ++k) {
    layouts[k].begin(shape, inputs[k].strides);
    in_packs = in_packs && (layouts[k].linear || layouts[k].sizes[0] % WIDTH == 0);
  }
  const int step = place.width * WIDTH;
  const Offset start = Offset(place.group()) * step * PACKS;
  const int count = int(minimum(layouts[0].size - start, Offset(step * PACKS)));
  const int packed = in_packs && count > 0 ? count - count % WIDTH : 0;
  const int limit = packed - place.index() * WIDTH;
  Number in[INPUTS], out[OUTPUTS];

  // One thread prefetches what a later threadgroup will read, so that memory stays busy meanwhile.
  const Offset ahead = start + Map::PREFETCH_DISTANCE;
  if (Map::PREFETCH_DISTANCE != 0 && place.index() == place.width - 1 && ahead + step * PACKS <= layouts[0].size) {
    UNROLL
    for (int k = 0; k < INPUTS; ++k) {
      if (layouts[k].linear && layouts[k].strides[0] == 1) prefetch(inputs[k].data + ahead, step * PACKS);
    }
  }

  if (limit > 0) {
    const Offset first = start + place.index() * WIDTH;
    Tile<typename Map::Stored, WIDTH, PACKS> tiles[INPUTS];
    UNROLL
    for (int k = 0; k < INPUTS; ++k) load_tile(tiles[k], inputs[k].data, layouts[k], first, step, limit);
    UNROLL
    for (int p = 0; p < PACKS; ++p) {
      if (p * step < limit) {
        Number results[OUTPUTS][WIDTH];
        UNROLL
        for (int i = 0; i < WIDTH; ++i) {
          UNROLL
          for (int k = 0; k < INPUTS; ++k) in[k] = Number(tiles[k].at(p, i));
          Map::apply(args, in, out);
          UNROLL
          for (int k = 0; k < OUTPUTS; ++k) results[k][i] = out[k];
        }
        UNROLL
        for (int k = 0; k < OUTPUTS; ++k) store(outputs[k] + first + p * step, results[k]);
      }
    }
  }

  // This takes the end of the array, or all of a layout that packs do not suit.
  NO_UNROLL
  for (int i = packed + place.index(); i < count; i += place.width) {
    UNROLL
    for (int k = 0; k < INPUTS; ++k) in[k] = Number(inputs[k].data[layouts[k].offset_of(start + i)]);
    Map::apply(args, in, out);
    UNROLL
    for (int k = 0; k < OUTPUTS; ++k) outputs[k][start + i] = typename Map::Stored(out[k]);
  }
}

}  // namespace ops
