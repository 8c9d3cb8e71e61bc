// The loop under every map. A thread takes CHUNKS packs of WIDTH adjacent elements.
//
// Defined before this file:
//   Stored, Number            the arrays' element type, and the type to compute in
//   INPUTS, OUTPUTS           how many arrays; all have the shape of SHAPE
//   EACH_INPUT, EACH_OUTPUT   call a macro with (number, name) for each
//   apply(in, out, setting)   the function itself

namespace ops {

// How packs are found in an array: at `stride` times their index if it is
// `flat`, else row by row. Packs that would straddle rows are not `usable`.
struct Access {
  int64_t stride;
  bool flat;
  bool usable;
};

inline Access access_to(Layout array) {
  Access access = {array.strides[array.rank - 1], true, true};
  int64_t expected = access.stride;
  ROLLED for (int d = array.rank - 1; d >= 0; --d) {
    access.flat = access.flat && (array.shape[d] == 1 || array.strides[d] == expected);
    expected *= array.shape[d];
  }
  access.usable = access.flat || array.shape[array.rank - 1] % WIDTH == 0;
  return access;
}

template <typename Pointer>
inline void read_input(thread Pack<Stored, WIDTH> (&packs)[CHUNKS], Pointer array, Layout layout,
                       Access access, int64_t first, int step, int room) {
  if (access.flat) {
    read_packs(packs, array + first * access.stride, access.stride, step, room);
    return;
  }
  UNROLL for (int c = 0; c < CHUNKS; ++c) {
    if (c * step < room) {
      Pack<Stored, WIDTH> one[1];
      read_packs(one, array + offset_of(layout, layout, layout.rank, first + c * step), access.stride, 0, 1);
      packs[c] = one[0];
    }
  }
}

template <typename Args>
inline void walk_elements(thread const Args& args, Place place) {
  const int step = place.width * WIDTH, span = step * CHUNKS;
  const int64_t start = place.group * span, left = extent(args.SHAPE, 0, args.SHAPE.rank) - start;
  const int count = left < span ? int(left) : span;
  const Setting setting = SETTING;
  Number in[INPUTS], out[OUTPUTS];

  Access access[INPUTS];
  bool usable = true;
#define INSPECT(k, name) access[k] = access_to(args.name##_layout), usable = usable && access[k].usable;
  EACH_INPUT(INSPECT)
  const int packed = usable && count > 0 ? count - count % WIDTH : 0;
  const int room = packed - place.x * WIDTH;

  if (room > 0) {
    const int64_t first = start + place.x * WIDTH;
    Pack<Stored, WIDTH> packs[INPUTS][CHUNKS];
#define READ(k, name) read_input(packs[k], args.name, args.name##_layout, access[k], first, step, room);
    EACH_INPUT(READ)
    UNROLL for (int c = 0; c < CHUNKS; ++c) {
      if (c * step < room) {
        Number results[OUTPUTS][WIDTH];
        UNROLL for (int i = 0; i < WIDTH; ++i) {
          UNROLL for (int k = 0; k < INPUTS; ++k) in[k] = Number(value(packs[k][c], i));
          apply(in, out, setting);
          UNROLL for (int k = 0; k < OUTPUTS; ++k) results[k][i] = out[k];
        }
#define WRITE(k, name) store(args.name + first + c * step, results[k]);
        EACH_OUTPUT(WRITE)
      }
    }
  }

  // The end of the array, or all of a layout that packs do not suit.
  ROLLED for (int i = packed + place.x; i < count; i += place.width) {
#define READ_ONE(k, name) \
  in[k] = Number(args.name[offset_of(args.name##_layout, args.SHAPE, args.SHAPE.rank, start + i)]);
    EACH_INPUT(READ_ONE)
    apply(in, out, setting);
#define WRITE_ONE(k, name) args.name[start + i] = Stored(out[k]);
    EACH_OUTPUT(WRITE_ONE)
  }
}

}  // namespace ops
