// Folds a tile into a running state, and writes p = exp(z - new max).

namespace ops {

struct Row {
  float top;
};

template <typename Args>
inline Row begin(thread const Args& args, int64_t index) { return Row(); }

template <typename Args>
inline void finish(thread const Args& args, thread Row& row, Partial total, int64_t index, bool writes) {
  const Partial old = from_state(args.old_max[index], args.old_sum[index]);
  merge(total, old);
  row.top = total.top;
  if (!writes) return;
  args.correction[index] = correction_for(old, total.top);
  args.new_max[index] = total.sum == 0.0f ? -INFINITY : total.top;
  args.new_sum[index] = total.sum;
}

inline float result(thread const Row& row, Score score, Index column) { return exponential(score.z - row.top); }

}  // namespace ops
