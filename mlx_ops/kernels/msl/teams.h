// Merges the partials of the threads that share a row.

namespace ops {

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
}

}  // namespace ops
