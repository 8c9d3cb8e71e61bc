// Reads of arrays that may be broadcast, transposed, reversed or sliced.

namespace ops {

// The offset in `array` of the element at `index` in the first `axes` axes of
// `full`, counted in row-major order. `array` has the rank of `full` and broadcasts to it.
inline int64_t offset_of(Layout array, Layout full, int axes, uint64_t index) {
  int64_t offset = 0;
  ROLLED for (int d = axes - 1; d >= 0 && index > 0; --d) {
    const uint64_t size = uint(full.shape[d]), above = index / size;
    if (array.shape[d] > 1) offset += int64_t(index - above * size) * array.strides[d];
    index = above;
  }
  return offset;
}

// load_packs for values that lie `stride` apart.
template <typename T, int N, int C, typename Pointer, typename I>
inline void read_packs(thread Pack<T, N> (&packs)[C], Pointer from, int64_t stride, I step, I room) {
  if (stride == 1) {
    load_packs(packs, from, step, room);
    return;
  }
  UNROLL for (int c = 0; c < C; ++c) {
    if (c * step < room) gather(packs[c], from + c * step * stride, stride);
  }
}

}  // namespace ops
