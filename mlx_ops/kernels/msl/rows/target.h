// What a row of logits is scored against. `x` may be a slice of the vocabulary:
// labels = {its first class, the classes in all, whether any target is ignored, which}.
// With OTHER, the targets are probabilities in that array.

namespace ops {

struct Target {
  Index column;  // -1 where the class is not in this slice
  bool ignored, invalid;
  float smoothing, z_loss, classes;
};

template <typename Args>
inline Target target_of(thread const Args& args, int64_t index) {
  Target target = {-1, false, false, args.settings[3], args.settings[4], float(args.labels[1])};
#if !OTHER
  const int64_t label = int64_t(args.targets[index]);
  target.ignored = args.labels[2] != 0 && label == args.labels[3];
  target.invalid = !target.ignored && (label < 0 || label >= args.labels[1]);
  if (!target.ignored && !target.invalid) {
    const int64_t column = label - args.labels[0];
    if (column >= 0 && column < args.x_layout.shape[args.x_layout.rank - 1]) target.column = Index(column);
  }
#endif
  return target;
}

}  // namespace ops
