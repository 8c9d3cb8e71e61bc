// g - p * sum(g), with g in `other`.

namespace ops {

struct Row {
  float top, pull;
  bool empty;
};

template <typename Args>
inline Row begin(thread const Args& args, int64_t index) { return Row(); }

inline void add(thread Partial& partial, thread const Row& row, Score score, Index column, float e) {
  partial.extra[0] += score.other;
}

template <typename Args>
inline void finish(thread const Args& args, thread Row& row, Partial total, int64_t index, bool writes) {
  row.top = total.top;
  row.pull = total.extra[0] * normaliser(total.sum);
  row.empty = MASK && total.sum == 0.0f;
}

inline float result(thread const Row& row, Score score, Index column) {
  return row.empty ? 0.0f : fma(-exponential(score.z - row.top), row.pull, score.other) * score.slope;
}

}  // namespace ops
