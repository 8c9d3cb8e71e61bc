// g * p, with one g a row.

namespace ops {

struct Row {
  float top, pull;
};

template <typename Args>
inline Row begin(thread const Args& args, int64_t index) {
  const Row row = {args.sums[2 * index], float(args.cotangent[index]) * normaliser(args.sums[2 * index + 1])};
  return row;
}

template <typename Args>
inline void finish(thread const Args& args, thread Row& row, Partial total, int64_t index, bool writes) {}

inline float result(thread const Row& row, Score score, Index column) {
  return exponential(score.z - row.top) * (row.pull * score.slope);
}

}  // namespace ops
