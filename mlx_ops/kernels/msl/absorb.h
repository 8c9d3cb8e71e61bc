// The step by which both engines call the op defined before this file.

namespace ops {

// Adds one score, no greater than partial.top, to a row's sums.
inline void absorb(thread Partial& partial, thread const Row& row, Score score, Index column) {
  const float e = exponential(score.z - partial.top);
  partial.sum += e;
#if EXTRAS
  add(partial, row, score, column, e);
#endif
}

}  // namespace ops
