// (z - top) - log(sum). Adding top to the logarithm first would round it away.

namespace ops {

struct Row {
  float top, log_sum;
};

template <typename Args>
inline Row begin(thread const Args& args, int64_t index) { return Row(); }

template <typename Args>
inline void finish(thread const Args& args, thread Row& row, Partial total, int64_t index, bool writes) {
  row.top = total.top;
  row.log_sum = (MASK || CAUSAL) && total.sum == 0.0f ? 0.0f : precise::log(total.sum);
}

inline float result(thread const Row& row, Score score, Index column) {
  return (score.z - row.top) - row.log_sum;
}

}  // namespace ops
