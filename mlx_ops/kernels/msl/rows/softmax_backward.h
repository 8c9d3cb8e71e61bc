// p * (g - sum(g * p)), with g in `other`. p is recomputed from x, since the
// forward result may have been rounded to 8 bits and costs as much to read.

namespace ops {

struct Row {
  float top, share, mean;
};

template <typename Args>
inline Row begin(thread const Args& args, int64_t index) { return Row(); }

inline void add(thread Partial& partial, thread const Row& row, Score score, Index column, float e) {
  partial.extra[0] = fma(e, score.other, partial.extra[0]);
}

template <typename Args>
inline void finish(thread const Args& args, thread Row& row, Partial total, int64_t index, bool writes) {
#if SINKS
  raise_top(total, args.sinks[index]);
  const float sunk = exponential(args.sinks[index] - total.top);
  total.sum += sunk;
#endif
  row.top = total.top;
  row.share = normaliser(total.sum);
  row.mean = total.extra[0] * row.share;
#if SINKS
  if (writes) args.to_sinks[index] = -sunk * row.share * row.mean;
#endif
}

inline float result(thread const Row& row, Score score, Index column) {
  return exponential(score.z - row.top) * (row.share * score.slope) * (score.other - row.mean);
}

}  // namespace ops
