// What the runtime hands to every kernel.
//
// `args` has a member for each array and each setting, under the name that Python gave it.
// An array's Shape is `args.NAME_shape`, and its strides are `args.NAME_strides`.
// `place` says where the thread is.
#pragma once

namespace ops {

// A threadgroup is a whole number of simdgroups. Metal does not say how thread positions fall
// into simdgroups, so threads are numbered by simdgroup and lane alone.
struct Place {
  int lane, simdgroup;
  int width, height;  // of the threadgroup
  uint x, y, z;       // of the threadgroup in the grid
  uint grid_x, grid_y;

  inline int index() const thread { return simdgroup * 32 + lane; }

  // These see the threadgroup as `height` lines of `width` threads, a power of two.
  inline int column() const thread { return index() & (width - 1); }
  inline int line() const thread { return index() >> ctz(width); }

  // The threadgroup's number, in a grid that wraps from x into y.
  inline uint group() const thread { return y * grid_x + x; }

  // The threadgroup's number along y and z, in a grid whose x axis counts the splits of a row.
  inline uint split_group() const thread { return z * grid_y + y; }
};

struct Shape {
  constant const int* sizes;
  int rank;

  // The size of an axis counted from the end, where 0 is the last. Missing axes have size 1.
  inline int from_end(int axis) const thread { return axis < rank ? sizes[rank - 1 - axis] : 1; }

  // The number of elements in the axes before the last `skipped`.
  template <typename I>
  inline I leading(int skipped) const thread {
    I size = 1;
    NO_UNROLL
    for (int d = 0; d < rank - skipped; ++d) size *= sizes[d];
    return size;
  }
};

// Stands in for an optional array that a call does not have. Stores to it do nothing.
struct Absent {
  template <typename I>
  inline Absent operator+(I) const thread {
    return Absent();
  }

  template <typename I>
  inline Absent operator[](I) const thread {
    return Absent();
  }
};

template <typename T>
inline float to_float(T value) {
  return float(value);
}
inline float to_float(Absent) { return 0.0f; }

template <typename T>
inline void store_one(device T* to, float value) {
  *to = T(value);
}
inline void store_one(Absent, float) {}

// Settings arrive as 32-bit words. A float takes one, and an integer two.
template <typename Pointer>
inline float float_setting(Pointer words) {
  return as_type<float>(words[0]);
}

template <typename Pointer>
inline int64_t integer_setting(Pointer words) {
  return int64_t(uint64_t(words[1]) << 32 | words[0]);
}

// a / b for numbers that are not negative. Unsigned division takes fewer instructions.
inline int quotient(int a, int b) { return int(uint(a) / uint(b)); }
inline int64_t quotient(int64_t a, int64_t b) { return int64_t(uint64_t(a) / uint64_t(b)); }

inline int ceil_div(int size, int step) { return quotient(size + step - 1, step); }

template <typename I>
inline I minimum(I a, I b) {
  return a < b ? a : b;
}

}  // namespace ops
