// Lets up to 32 threadgroups of one launch share a row, through a board in device memory.
//
// Each posts its partial and waits for the others'. Nothing promises that the others are
// running, so a group that waits too long works out a missing partial itself: the same bits
// that its owner will post. Every word of the board says for itself whether it is filled,
// so no ordering is needed, only that a volatile store is seen by other groups. That holds
// on CUDA. Metal does not promise it, and takes SPLIT instead.

namespace ops {

#define UNPOSTED 0xffffffffu  // a NaN that no arithmetic yields
#define PATIENCE 256          // reads of the board, each about half a microsecond

inline bool await_post(volatile device float* post, thread Partial& partial) {
  ROLLED for (int tries = 0; tries < PATIENCE; ++tries) {
    float words[PARTIAL_FLOATS];
    bool complete = true;
    UNROLL for (int k = 0; k < PARTIAL_FLOATS; ++k) words[k] = post[k];
    UNROLL for (int k = 0; k < PARTIAL_FLOATS; ++k) complete = complete && as_type<uint>(words[k]) != UNPOSTED;
    if (complete) {
      partial = get_partial(&words[0]);
      return true;
    }
  }
  return false;
}

// Posts `partial` as that of `part`. Returns a part that is still missing, or else -1 with the
// whole row's partial in its place. `posts` has four floats for each part.
inline int meet_peers(thread Partial& partial, volatile device float* posts, int parts, int part,
                      Place place, threadgroup float* result) {
  if (place.x < 32) {
    float missing = -1.0f;
    if (place.x == part) put_partial(posts + 4 * part, partial);
    else partial = empty_partial();
    if (place.x < parts && place.x != part && !await_post(posts + 4 * place.x, partial)) missing = float(place.x);
    UNROLL for (int apart = 1; apart < 32; apart *= 2) missing = fmax(missing, simd_shuffle_xor(missing, ushort(apart)));
    merge_lanes(partial, 32);
    if (place.x == 0) put_partial(result + 1, partial), result[0] = missing;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  partial = get_partial(result + 1);
  return int(result[0]);
}

}  // namespace ops
