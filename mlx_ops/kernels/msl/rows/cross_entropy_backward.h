// g * (p * (1 + 2 z_loss lse) - smoothed target), from the sums of the whole vocabulary.

namespace ops {

struct Row {
  float top, pull, on_target, everywhere;
  Index column;
  bool skipped;
};

template <typename Args>
inline Row begin(thread const Args& args, int64_t index) {
  const Target target = target_of(args, index);
  const float top = args.sums[4 * index], sum = args.sums[4 * index + 1];
  const float g = target.invalid ? NAN : args.cotangent[index];
  const float pull = g * fma(2.0f * target.z_loss, top + precise::log(sum), 1.0f) * normaliser(sum);
  const Row kept = {top, pull, g * (1.0f - target.smoothing), g * target.smoothing / target.classes, target.column, false};
  const Row ignored = {0.0f, 0.0f, 0.0f, 0.0f, -1, true};
  return target.ignored ? ignored : kept;
}

template <typename Args>
inline void finish(thread const Args& args, thread Row& row, Partial total, int64_t index, bool writes) {}

inline float result(thread const Row& row, Score score, Index column) {
  const float wanted = OTHER ? score.other * row.on_target : column == row.column ? row.on_target : 0.0f;
  return (fma(exponential(score.z - row.top), row.pull, -row.everywhere) - wanted) * score.slope;
}

}  // namespace ops
