// Where a thread is, and where an array's elements are.

namespace ops {

struct Place {
  int64_t group;  // the threadgroup's number in the launch
  int x, y;       // the thread within it
  int width, height;
};

struct Layout {
  constant const int* shape;
  constant const int64_t* strides;  // null in a program whose inputs are contiguous
  int rank;
};

// The number of elements in axes [first, stop).
inline int64_t extent(Layout layout, int first, int stop) {
  int64_t size = 1;
  ROLLED for (int d = first; d < stop; ++d) size *= layout.shape[d];
  return size;
}

}  // namespace ops
