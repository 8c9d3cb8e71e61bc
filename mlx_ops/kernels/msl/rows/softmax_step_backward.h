// The cotangent of p is in `other`. All four results move with the new max, whose
// whole cotangent goes in equal shares to the scores that attain it, or else to the old max.

namespace ops {

struct Row {
  float top, to_sum, to_peak;
};

template <typename Args>
inline Row begin(thread const Args& args, int64_t index) {
  const Row row = {fmax(args.new_max[index], -LARGEST), args.by_sum[index]};
  return row;
}

inline void add(thread Partial& partial, thread const Row& row, Score score, Index column, float e) {
  partial.extra[0] = fma(e, score.other + row.to_sum, partial.extra[0]);
  partial.extra[1] += score.z == row.top ? 1.0f : 0.0f;
}

template <typename Args>
inline void finish(thread const Args& args, thread Row& row, Partial total, int64_t index, bool writes) {
  const Partial old = from_state(args.old_max[index], args.old_sum[index]);
  const float correction = correction_for(old, row.top), peaks = total.extra[1];
  const float through_correction = fma(row.to_sum, old.sum, args.by_correction[index]) * correction;
  raise_top(total, row.top);
  const float to_max = args.by_max[index] - total.extra[0] - through_correction;
  row.to_peak = peaks > 0.0f ? to_max / peaks : 0.0f;
  if (!writes) return;
  args.to_max[index] = through_correction + (peaks == 0.0f && old.sum != 0.0f ? to_max : 0.0f);
  args.to_sum[index] = row.to_sum * correction;
}

inline float result(thread const Row& row, Score score, Index column) {
  const float direct = exponential(score.z - row.top) * (score.other + row.to_sum);
  return (direct + (score.z == row.top ? row.to_peak : 0.0f)) * score.slope;
}

}  // namespace ops
