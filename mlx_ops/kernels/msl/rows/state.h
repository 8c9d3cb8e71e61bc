// A SoftmaxState as a Partial. One with sum == 0 is empty, whatever its max says.

namespace ops {

inline Partial from_state(float largest, float sum) {
  Partial partial = empty_partial();
  if (sum != 0.0f) raise_top(partial, largest);
  partial.sum = sum;
  return partial;
}

// What takes `old` to a new top. There is nothing to carry over from an empty state.
inline float correction_for(Partial old, float top) { return old.sum == 0.0f ? 0.0f : exponential(old.top - top); }

}  // namespace ops
