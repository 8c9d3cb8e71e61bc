// The loss, and the four sums that it comes from: {top, sum, the target's z, the sum of z}.
// The sums of slices of a vocabulary merge into those of the whole.

namespace ops {

struct Row {
  Target target;
  bool skipped;
};

template <typename Args>
inline Row begin(thread const Args& args, int64_t index) {
  Row row = {target_of(args, index)};
  row.skipped = row.target.ignored;
  return row;
}

#if EXTRAS
inline void add(thread Partial& partial, thread const Row& row, Score score, Index column, float e) {
  partial.extra[0] += score.z;
#if OTHER
  partial.extra[1] += score.other == 0.0f ? 0.0f : score.other * score.z;
#endif
}
#endif

template <typename Args>
inline void finish(thread const Args& args, thread Row& row, Partial total, int64_t index, bool writes) {
  if (!writes) return;
  const Target target = row.target;
  float picked = target.invalid ? NAN : 0.0f, all = 0.0f;
#if EXTRAS
  all = total.extra[0];
#endif
#if OTHER
  picked = total.extra[1];
#else
  if (target.column >= 0) {
    const int64_t at = index * args.x_layout.shape[args.x_layout.rank - 1] + target.column;
    const Scaling scaling = scaling_of(args);
    picked = score_of(scaling, is_rough(scaling), float(args.x[at]), 0.0f).z;
  }
#endif
  const float log_sum = precise::log(total.sum), lse = total.top + log_sum;
  float loss = (1.0f - target.smoothing) * (total.top - picked) + log_sum;
  if (target.smoothing > 0.0f) loss += target.smoothing * (total.top - all / target.classes);
  if (target.z_loss > 0.0f) loss += target.z_loss * lse * lse;
  args.loss[index] = target.ignored ? 0.0f : loss;
  device float* sums = args.sums + 4 * index;
  sums[0] = total.top, sums[1] = total.sum, sums[2] = picked, sums[3] = all;
}

}  // namespace ops
