// exp(z) / (sum(exp(z)) + exp(sink))

namespace ops {

struct Row {
  float top, share;
};

template <typename Args>
inline Row begin(thread const Args& args, int64_t index) { return Row(); }

template <typename Args>
inline void finish(thread const Args& args, thread Row& row, Partial total, int64_t index, bool writes) {
#if SINKS
  raise_top(total, args.sinks[index]);
  total.sum += exponential(args.sinks[index] - total.top);
#endif
  row.top = total.top;
  row.share = normaliser(total.sum);
}

inline float result(thread const Row& row, Score score, Index column) {
  return exponential(score.z - row.top) * row.share;
}

}  // namespace ops
