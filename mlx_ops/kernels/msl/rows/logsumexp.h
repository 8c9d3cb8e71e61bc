// top + log(sum). Both are kept for the backward pass.

namespace ops {

struct Row {};

template <typename Args>
inline Row begin(thread const Args& args, int64_t index) { return Row(); }

template <typename Args>
inline void finish(thread const Args& args, thread Row& row, Partial total, int64_t index, bool writes) {
  if (!writes) return;
  store_one(args.reduced + index, total.top + precise::log(total.sum));
  put_partial(args.sums + 2 * index, total);
}

}  // namespace ops
