// The row engine: a team of threads walks one row of `x`, for the op defined before this file.
//
// A thread holds a tile of CHUNKS packs in registers. If the team's tiles cover
// the row, it is read once. If not (LOOPED), they are folded last to first by the
// online softmax, and all but the first are read again, newest first, for the write.
// The first STASHED tiles are spared that by threadgroup memory. If HELD, the very
// first waits in registers instead, and the stash takes the STASHED after it.
// Packs are aligned in the output; the few elements before and after them go singly.
//
// TEAM says who shares a row:
//   LANES    place.width lanes of a simdgroup
//   GROUP    a threadgroup
//   PEERS    several threadgroups, which meet within the launch (peers.h)
//   SPLIT    up to PARTS threadgroups, which do not. An op that REDUCES is then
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
  threadgroup uint* stash;  // this thread's first slot
  int apart;                // words from one of its slots to the next
  int stashed;              // tiles that are there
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
  Score score = score_of(walk.scaling, is_rough(walk.scaling), float(args.x[walk.start + column]), other);
#if MASK
  score = masked(score, mask_at(args, walk, column));
#endif
  return score;
}

// How many columns from `column` on lie in packs that hold something visible.
inline Index readable(thread const Walk& walk, Index column) { return least(walk.end, walk.visible) - column; }

inline bool is_stashed(thread const Walk& walk, int t) { return STASHED && t >= HELD && t < HELD + walk.stashed; }

// The slot of the first pack of tile `t` of x (0) or other (1).
inline threadgroup uint* slot_of(thread const Walk& walk, int t, int array) {
  return walk.stash + ((t - HELD) * (1 + OTHER) + array) * CHUNKS * walk.apart;
}

// Asks for the tiles in the order in which they are folded, as one batch each.
template <typename Args>
inline void start_stash(thread const Args& args, thread const Walk& walk, Index first) {
  Packs packs;
  ROLLED for (int t = HELD + walk.stashed - 1; t >= HELD; --t, end_stash_batch()) {
    const Index column = first + t * walk.step * CHUNKS, room = readable(walk, column);
    if (room <= 0) continue;
    stash_packs(packs.x, slot_of(walk, t, 0), walk.apart, args.x + walk.start + column, walk.step, room);
#if OTHER
    stash_packs(packs.other, slot_of(walk, t, 1), walk.apart, args.other + walk.start + column, walk.step, room);
#endif
  }
}

// Reads tile number `t`, which starts at `column`.
template <typename Args>
inline void fetch(thread const Args& args, thread const Walk& walk, int t, Index column, thread Packs& packs) {
  const Index room = readable(walk, column);
  if (room <= 0) return;
  if (is_stashed(walk, t)) {
    UNROLL for (int c = 0; c < CHUNKS; ++c) {
      if (c * walk.step >= room) continue;
      unstash(packs.x[c], slot_of(walk, t, 0) + c * walk.apart);
#if OTHER
      unstash(packs.other[c], slot_of(walk, t, 1) + c * walk.apart);
#endif
    }
  } else {
    load_packs(packs.x, args.x + walk.start + column, walk.step, room);
#if OTHER
    load_packs(packs.other, args.other + walk.start + column, walk.step, room);
#endif
  }
#if MASK && AXES == 1
  read_packs(packs.mask, args.mask + walk.mask_start + column * walk.mask_stride, walk.mask_stride, walk.step, room);
#endif
}

template <bool ROUGH, typename Args>
inline void unpack_as(thread const Args& args, thread const Walk& walk, Index column,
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
      Score score = score_of(walk.scaling, ROUGH, float(value(packs.x[c], i)), other);
#if MASK && AXES == 1
      score = masked(score, value(packs.mask[c], i));
#elif MASK
      score = masked(score, mask_at(args, walk, at + i));
#endif
      tile.score[c][i] = masked(score, !CAUSAL || i < walk.visible - at);
    }
  }
}

template <typename Args>
inline void unpack(thread const Args& args, thread const Walk& walk, Index column,
                   thread const Packs& packs, thread Tile& tile) {
  if (is_rough(walk.scaling)) unpack_as<true>(args, walk, column, packs, tile);
  else unpack_as<false>(args, walk, column, packs, tile);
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

// The elements outside the packs, and the column of one of them.
inline Index singles(thread const Walk& walk) { return walk.columns - (walk.end - walk.head); }
inline Index single_at(thread const Walk& walk, Index i) { return i < walk.head ? i : i - walk.head + walk.end; }

template <typename Args>
inline void fold_singles(thread const Args& args, thread const Walk& walk, thread const Row& row,
                         Index member, Index team, thread Partial& partial) {
  ROLLED for (Index i = member; i < singles(walk); i += team) {
    const Index at = single_at(walk, i);
    if (at >= walk.visible) continue;
    const Score score = score_at(args, walk, at);
    raise_top(partial, score.z);
    absorb(partial, row, score, at);
  }
}

// The sums over one member's share of the row. Its first tile is left in `tile`.
// The singles are read while other loads are in flight.
template <typename Args>
inline Partial reduce(thread const Args& args, thread const Walk& walk, thread const Row& row,
                      Index member, Index team, thread Tile& tile) {
  const Index first = walk.head + member * WIDTH, stride = walk.step * CHUNKS;
  Partial partial = empty_partial();
  Packs held;
  if (HELD) fetch(args, walk, 0, first, held);
  if (STASHED) {
    start_stash(args, walk, first);
    fold_singles(args, walk, row, member, team, partial);
  }
  ROLLED for (int t = LOOPED && readable(walk, first) > 0 ? int((readable(walk, first) - 1) / stride) : 0; t >= HELD; --t) {
    const Index column = first + t * stride;
    Packs packs;
    if (is_stashed(walk, t)) await_stash(t - HELD);
    fetch(args, walk, t, column, packs);
    if (!STASHED && t == 0) fold_singles(args, walk, row, member, team, partial);
    unpack(args, walk, column, packs, tile);
    fold(partial, row, walk, column, tile);
    if (!LOOPED) break;
  }
  if (HELD) {
    unpack(args, walk, first, held, tile);
    fold(partial, row, walk, first, tile);
  }
  return partial;
}

#if WRITES
template <typename Args>
inline void refill(thread const Args& args, thread const Walk& walk, int t, Index column, thread Tile& tile) {
  Packs packs;
  fetch(args, walk, t, column, packs);
  unpack(args, walk, column, packs, tile);
}

// Writes one member's share of the row, starting with the tile that `reduce` left, if it ran.
template <typename Args>
inline void write(thread const Args& args, thread const Walk& walk, thread const Row& row,
                  Index member, Index team, thread Tile& tile) {
  Index column = walk.head + member * WIDTH;
  if (MERGES || !REDUCES) refill(args, walk, 0, column, tile);
  ROLLED for (int t = 1;; ++t) {
    UNROLL for (int c = 0; c < CHUNKS; ++c) {
      const Index at = column + c * walk.step;
      if (at < walk.end) {
        float values[WIDTH];
        UNROLL for (int i = 0; i < WIDTH; ++i) values[i] = result(row, tile.score[c][i], at + i);
        store(args.out + walk.start + at, values);
      }
    }
    column += walk.step * CHUNKS;
    if (!LOOPED || column >= walk.end) break;
    refill(args, walk, t, column, tile);
  }
  ROLLED for (Index i = member; i < singles(walk); i += team) {
    const Index at = single_at(walk, i);
    store_one(args.out + walk.start + at, result(row, score_at(args, walk, at), at));
  }
}
#endif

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

// Asks early for what a later threadgroup will read, so that memory works while this one computes.
// What is asked for much too early leaves the cache again, and is read from memory twice.
template <typename Args>
inline void read_ahead(thread const Args& args, Place place, int64_t from, Index count, int64_t size) {
  from += AHEAD / (sizeof(X) * (1 + OTHER));
  if (!AHEAD || place.x != place.width - 1 || place.y != 0 || from + count > size) return;
  will_read(args.x + from, int(count));
#if OTHER
  will_read(args.other + from, int(count));
#endif
}

template <typename Args>
inline void walk_row(thread const Args& args, Place place, threadgroup float* slots, threadgroup uint* stash) {
  const int axes = args.x_layout.rank - AXES;
  const int64_t rows = extent(args.x_layout, 0, axes);
  const Index columns = AXES == 1 ? args.x_layout.shape[axes] : Index(extent(args.x_layout, axes, axes + AXES));
#if TEAM == PEERS
  const int parts = args.board_layout.shape[1];
#else
  const int parts = TEAM == SPLIT ? int(least((columns - 1) / (THREADS * CHUNKS * WIDTH) + 1, PARTS)) : 1;
#endif
  const int groups = MERGES && !WRITES ? 1 : parts;
  int64_t index = TEAM == LANES ? place.group * place.height + place.y : int64_t(uint64_t(place.group) / uint(groups));
  const int part = TEAM == LANES ? 0 : int(place.group - index * groups);

  // Lanes beyond the last row stay for the shuffles, on a row of no columns.
  const bool live = index < rows;
  if (!live && TEAM != LANES) return;
  if (!live) index = 0;

  const Index team = Index(parts) * place.width, member = Index(part) * place.width + place.x;
  Walk walk = walk_of(args, index, live ? columns : 0, team);
  walk.stash = stash + 4 * place.x, walk.apart = 4 * place.width, walk.stashed = STASHED;
  if (TEAM != PEERS) read_ahead(args, place, walk.start, columns * place.height, rows * columns);
  Row row = begin(args, index);
#if SKIPS_ROWS
  if (row.skipped) walk.visible = 0;
#endif
  Tile tile;
  Partial total = empty_partial();

#if MERGES
  if (place.x < parts) total = get_partial(args.partials + (index * parts + place.x) * PARTIAL_FLOATS);
  merge_team(total, place, slots);
#elif REDUCES
  total = reduce(args, walk, row, member, team, tile);
  merge_team(total, place, slots);
#endif

#if TEAM == PEERS
  // Peers wait in step, which would leave memory idle.
  read_ahead(args, place, walk.start + part * (columns / parts), columns / parts, rows * columns);
  device float* posts = (device float*)args.board + index * parts * 4;
  threadgroup float* verdict = slots + 32 * PARTIAL_FLOATS;
  int missing = meet_peers(total, posts, parts, part, place, verdict);
  if (missing >= 0) {
    walk.stashed = 0;  // what is there is ours
    ROLLED while (missing >= 0) {
      total = reduce(args, walk, row, Index(missing) * place.width + place.x, team, tile);
      merge_team(total, place, slots);
      missing = meet_peers(total, posts, parts, missing, place, verdict);
    }
    refill(args, walk, 0, walk.head + member * WIDTH, tile);
  }
#endif

#if FIRST_PASS
  if (place.x == 0) put_partial(args.partials + (index * parts + part) * PARTIAL_FLOATS, total);
#else
  finish(args, row, total, index, live && member == 0);
#endif

#if WRITES && !FIRST_PASS
  write(args, walk, row, member, team, tile);
#endif
}

}  // namespace ops
