// The row engine's twin for an axis that is not the last, without a transpose.
//
// `x` is seen as (outer, length, inner), with inner a multiple of WIDTH. A thread
// takes WIDTH adjacent inner positions, each a "row" to the op, and the
// place.height threads above one another share their length. All is read twice.

namespace ops {

struct Stack {
  Pack<X, WIDTH> x[CHUNKS];
#if OTHER
  Pack<Other, WIDTH> other[CHUNKS];
#endif
};

template <typename Args>
inline void fetch(thread const Args& args, int64_t at, int64_t step, int64_t room, thread Stack& stack) {
  load_packs(stack.x, args.x + at, step, room);
#if OTHER
  load_packs(stack.other, args.other + at, step, room);
#endif
}

inline Score score_in(thread const Stack& stack, Scaling scaling, int c, int i) {
  float other = 0.0f;
#if OTHER
  other = float(value(stack.other[c], i));
#endif
  return score_of(scaling, is_rough(scaling), float(value(stack.x[c], i)), other);
}

// Merges the partials of threads above one another. place.height is a power of two.
inline void merge_height(thread Partial& partial, Place place, threadgroup float* slots) {
  threadgroup float* mine = slots + (place.y * place.width + place.x) * PARTIAL_FLOATS;
  ROLLED for (int active = place.height; active > 0; active /= 2) {
    if (place.y < active) {
      if (active < place.height) merge(partial, get_partial(mine + active * place.width * PARTIAL_FLOATS));
      put_partial(mine, partial);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
  partial = get_partial(slots + place.x * PARTIAL_FLOATS);
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

template <typename Args>
inline void walk_columns(thread const Args& args, Place place, threadgroup float* slots) {
  const int rank = args.x_layout.rank, axis = rank - TRAILING - AXES;
  const int64_t length = extent(args.x_layout, axis, axis + AXES), inner = extent(args.x_layout, axis + AXES, rank);
  const int64_t across = (inner - 1) / (place.width * WIDTH) + 1, outer = place.group / across;
  if (outer >= extent(args.x_layout, 0, axis)) return;

  // Threads beyond the last column stay for the barriers, on an empty range.
  const int64_t wanted = ((place.group - outer * across) * place.width + place.x) * WIDTH;
  const bool live = wanted < inner;
  const int64_t index = outer * inner + (live ? wanted : 0);
  const int64_t first = (outer * length + place.y) * inner + wanted, end = live ? (outer + 1) * length * inner : 0;
  const int64_t step = place.height * inner;
  const Scaling scaling = scaling_of(args);
  Row rows[WIDTH];
  Partial totals[WIDTH];
  Stack stack;
  UNROLL for (int i = 0; i < WIDTH; ++i) rows[i] = begin(args, index + i), totals[i] = empty_partial();

  int64_t at = first;
  ROLLED for (; at < end; at += step * CHUNKS) {
    if (!REDUCES) continue;
    fetch(args, at, step, end - at, stack);
    UNROLL for (int i = 0; i < WIDTH; ++i) {
      Score scores[CHUNKS];
      float top = totals[i].top;
      UNROLL for (int c = 0; c < CHUNKS; ++c) {
        scores[c] = c * step < end - at ? score_in(stack, scaling, c, i) : hidden_score();
        top = fmax(top, scores[c].z);
      }
      raise_top(totals[i], top);
      UNROLL for (int c = 0; c < CHUNKS; ++c) absorb(totals[i], rows[i], scores[c], 0);
    }
  }
  UNROLL for (int i = 0; i < WIDTH; ++i) {
    if (REDUCES) merge_height(totals[i], place, slots);
    finish(args, rows[i], totals[i], index + i, live && place.y == 0);
  }

#if WRITES
  // Backwards, since what was read last is likeliest to be in the cache.
  ROLLED for (at -= step * CHUNKS; at >= first; at -= step * CHUNKS) {
    fetch(args, at, step, end - at, stack);
    UNROLL for (int c = 0; c < CHUNKS; ++c) {
      if (c * step < end - at) {
        float values[WIDTH];
        UNROLL for (int i = 0; i < WIDTH; ++i) values[i] = result(rows[i], score_in(stack, scaling, c, i), 0);
        store(args.out + at + c * step, values);
      }
    }
  }
#endif
}

}  // namespace ops
