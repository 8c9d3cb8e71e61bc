// The row engine: a team of threads walks one row of `x`, for the op defined before this file.
//
// A thread holds a tile of CHUNKS packs in registers. If the team's tiles cover
// the row, it is read once. If not (LOOPED), they are folded last to first by the
// online softmax, and all but the first are read again, newest first, for the write.
// Packs are aligned in the output; the few elements before and after them go singly.
//
// TEAM says who shares a row:
//   LANES    place.width lanes of a simdgroup
//   GROUP    a threadgroup
//   CLUSTER  PARTS threadgroups that can reach each other's memory
//   SPLIT    up to PARTS threadgroups that cannot. An op that REDUCES is then
//            launched twice: to write their partial sums (FIRST_PASS), and to merge them.

namespace ops {

#define MERGES (TEAM == SPLIT && REDUCES && !FIRST_PASS)

struct Walk {
  int64_t start;       // of the row in x, other and out
  int64_t mask_start, mask_stride;
  Index columns;
  Index visible;       // columns from here on are hidden, and not read
  Index head, end;     // the packs cover columns [head, end)
  Index step;          // between one thread's packs
  Scaling scaling;
};

struct Packs {
  Pack<X, WIDTH> x[CHUNKS];
#if OTHER
  Pack<Other, WIDTH> other[CHUNKS];
#endif
#if MASK
  Pack<Mask, WIDTH> mask[CHUNKS];
#endif
};

struct Tile {
  Score score[CHUNKS][WIDTH];
};

inline Index least(Index a, Index b) { return a < b ? a : b; }

#if MASK
template <typename Args>
inline Mask mask_at(thread const Args& args, thread const Walk& walk, Index column) {
  if (AXES == 1) return args.mask[walk.mask_start + column * walk.mask_stride];
  return args.mask[offset_of(args.mask_layout, args.x_layout, args.x_layout.rank, walk.start + column)];
}
#endif

template <typename Args>
inline Score score_at(thread const Args& args, thread const Walk& walk, Index column) {
  if (column >= walk.visible) return hidden_score();
  float other = 0.0f;
#if OTHER
  other = float(args.other[walk.start + column]);
#endif
  Score score = score_of(walk.scaling, float(args.x[walk.start + column]), other);
#if MASK
  score = masked(score, mask_at(args, walk, column));
#endif
  return score;
}

// How many columns from `column` on lie in packs that hold something visible.
inline Index readable(thread const Walk& walk, Index column) { return least(walk.end, walk.visible) - column; }

template <typename Args>
inline void fetch(thread const Args& args, thread const Walk& walk, Index column, thread Packs& packs) {
  const Index room = readable(walk, column);
  if (room <= 0) return;
  load_packs(packs.x, args.x + walk.start + column, walk.step, room);
#if OTHER
  load_packs(packs.other, args.other + walk.start + column, walk.step, room);
#endif
#if MASK && AXES == 1
  read_packs(packs.mask, args.mask + walk.mask_start + column * walk.mask_stride, walk.mask_stride, walk.step, room);
#endif
}

template <typename Args>
inline void unpack(thread const Args& args, thread const Walk& walk, Index column,
                   thread const Packs& packs, thread Tile& tile) {
  UNROLL for (int c = 0; c < CHUNKS; ++c) {
    const Index at = column + c * walk.step;
    if (readable(walk, at) <= 0) {
      UNROLL for (int i = 0; i < WIDTH; ++i) tile.score[c][i] = hidden_score();
      continue;
    }
    UNROLL for (int i = 0; i < WIDTH; ++i) {
      float other = 0.0f;
#if OTHER
      other = float(value(packs.other[c], i));
#endif
      Score score = score_of(walk.scaling, float(value(packs.x[c], i)), other);
#if MASK && AXES == 1
      score = masked(score, value(packs.mask[c], i));
#elif MASK
      score = masked(score, mask_at(args, walk, at + i));
#endif
      tile.score[c][i] = masked(score, !CAUSAL || i < walk.visible - at);
    }
  }
}

inline void fold(thread Partial& partial, thread const Row& row, thread const Walk& walk, Index column,
                 thread const Tile& tile) {
  float top = partial.top;
  UNROLL for (int c = 0; c < CHUNKS; ++c) {
    UNROLL for (int i = 0; i < WIDTH; ++i) top = fmax(top, tile.score[c][i].z);
  }
  raise_top(partial, top);
  UNROLL for (int c = 0; c < CHUNKS; ++c) {
    const Index at = column + c * walk.step;
    if (readable(walk, at) > 0) {
      UNROLL for (int i = 0; i < WIDTH; ++i) absorb(partial, row, tile.score[c][i], at + i);
    }
  }
}

// Merges within each aligned run of `lanes` lanes, a power of two. Every lane gets the result.
inline void merge_lanes(thread Partial& partial, int lanes) {
  float top = partial.top;
  UNROLL for (int apart = 1; apart < 32; apart *= 2) {
    if (apart < lanes) top = fmax(top, simd_shuffle_xor(top, ushort(apart)));
  }
  raise_top(partial, top);
  UNROLL for (int apart = 1; apart < 32; apart *= 2) {
    if (apart < lanes) {
      partial.sum += simd_shuffle_xor(partial.sum, ushort(apart));
#if EXTRAS
      UNROLL for (int k = 0; k < EXTRAS; ++k) partial.extra[k] += simd_shuffle_xor(partial.extra[k], ushort(apart));
#endif
    }
  }
}

inline void merge_team(thread Partial& partial, Place place, threadgroup float* slots) {
  merge_lanes(partial, TEAM == LANES ? place.width : 32);
  if (TEAM == LANES) return;
  const int lane = place.x % 32;
  if (lane == 0) put_partial(slots + place.x / 32 * PARTIAL_FLOATS, partial);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  partial = lane < place.width / 32 ? get_partial(slots + lane * PARTIAL_FLOATS) : empty_partial();
  merge_lanes(partial, 32);
#if TEAM == CLUSTER
  threadgroup Partial* peers = (threadgroup Partial*)slots + 32;
  share_with_cluster(peers, partial);
  partial = peers[lane % PARTS];
  merge_lanes(partial, PARTS);
#endif
}

template <typename Args>
inline Walk walk_of(thread const Args& args, int64_t index, Index columns, Index team) {
  const int rank = args.x_layout.rank;
  Walk walk = {index * columns, 0, 0, columns, columns};
  walk.head = least(Index(-walk.start & (WIDTH - 1)), columns);
  walk.end = walk.head + ((columns - walk.head) & -WIDTH);
  walk.step = team * WIDTH;
  walk.scaling = scaling_of(args);
#if CAUSAL
  const int queries = args.x_layout.shape[rank - 2];
  walk.visible = columns - Index(queries - 1 - int(uint64_t(index) % uint(queries)));
  if (walk.visible < 0) walk.visible = 0;
#endif
#if MASK
  walk.mask_start = offset_of(args.mask_layout, args.x_layout, rank - AXES, index);
  walk.mask_stride = args.mask_layout.shape[rank - 1] > 1 ? args.mask_layout.strides[rank - 1] : 0;
#endif
  return walk;
}

template <typename Args>
inline void walk_row(thread const Args& args, Place place, threadgroup float* slots) {
  const int axes = args.x_layout.rank - AXES;
  const int64_t rows = extent(args.x_layout, 0, axes);
  const Index columns = AXES == 1 ? args.x_layout.shape[axes] : Index(extent(args.x_layout, axes, axes + AXES));
  const int parts = TEAM == SPLIT ? int(least((columns - 1) / (THREADS * CHUNKS * WIDTH) + 1, PARTS)) : PARTS;
  const int groups = MERGES && !WRITES ? 1 : parts;
  int64_t index = TEAM == LANES ? place.group * place.height + place.y : int64_t(uint64_t(place.group) / uint(groups));
  const int part = TEAM == LANES ? 0 : int(place.group - index * groups);

  // Lanes beyond the last row stay for the shuffles, on a row of no columns.
  const bool live = index < rows;
  if (!live && TEAM != LANES) return;
  if (!live) index = 0;
#if TEAM == CLUSTER
  join_cluster();
#endif

  const Index team = Index(parts) * place.width, member = Index(part) * place.width + place.x;
  Walk walk = walk_of(args, index, live ? columns : 0, team);
  Row row = begin(args, index);
#if SKIPS_ROWS
  if (row.skipped) walk.visible = 0;
#endif
  const Index first = walk.head + member * WIDTH, stride = walk.step * CHUNKS;
  const Index singles = walk.columns - (walk.end - walk.head);
  Packs packs;
  Tile tile;
  Partial total = empty_partial();

#if MERGES
  if (place.x < parts) total = get_partial(args.partials + (index * parts + place.x) * PARTIAL_FLOATS);
#elif REDUCES
  Index column = first;
  if (LOOPED && readable(walk, first) > 0) column += (readable(walk, first) - 1) / stride * stride;
  ROLLED for (;; column -= stride) {
    const bool last = !LOOPED || column == first;
    fetch(args, walk, column, packs);
    // Here, so that these loads are in flight beside the tile's.
    ROLLED for (Index i = member; last && i < singles; i += team) {
      const Index at = i < walk.head ? i : i - walk.head + walk.end;
      if (at >= walk.visible) continue;
      const Score score = score_at(args, walk, at);
      raise_top(total, score.z);
      absorb(total, row, score, at);
    }
    unpack(args, walk, column, packs, tile);
    fold(total, row, walk, column, tile);
    if (last) break;
  }
#endif
  if (REDUCES) merge_team(total, place, slots);

#if FIRST_PASS
  if (place.x == 0) put_partial(args.partials + (index * parts + part) * PARTIAL_FLOATS, total);
#else
  finish(args, row, total, index, live && member == 0);
#endif

#if WRITES && !FIRST_PASS
  if (MERGES || !REDUCES) {
    fetch(args, walk, first, packs);
    unpack(args, walk, first, packs, tile);
  }
  ROLLED for (Index from = first;;) {
    UNROLL for (int c = 0; c < CHUNKS; ++c) {
      const Index at = from + c * walk.step;
      if (at < walk.end) {
        float values[WIDTH];
        UNROLL for (int i = 0; i < WIDTH; ++i) values[i] = result(row, tile.score[c][i], at + i);
        store(args.out + walk.start + at, values);
      }
    }
    from += stride;
    if (!LOOPED || from >= walk.end) break;
    fetch(args, walk, from, packs);
    unpack(args, walk, from, packs, tile);
  }
  ROLLED for (Index i = member; i < singles; i += team) {
    const Index at = i < walk.head ? i : i - walk.head + walk.end;
    store_one(args.out + walk.start + at, result(row, score_at(args, walk, at), at));
  }
#endif
}

}  // namespace ops
