// Metal's vector types, on clang's.
#pragma once

namespace metal {

// It has only its element's alignment.
template <typename T, int N>
struct packed_vec {
  T item[N];

  packed_vec() = default;
  packed_vec(vec<T, N> from) {
    for (int i = 0; i < N; ++i) item[i] = from[i];
  }

  T operator[](int i) const { return item[i]; }

  operator vec<T, N>() const {
    vec<T, N> to;
    for (int i = 0; i < N; ++i) to[i] = item[i];
    return to;
  }
};

template <typename T, int N>
inline T dot(vec<T, N> a, vec<T, N> b) {
  T total = a[0] * b[0];
  for (int i = 1; i < N; ++i) total += a[i] * b[i];
  return total;
}

}  // namespace metal

// The components that the arguments of a vector's constructor hold.
template <typename... Parts> struct EmulatorCount { enum { VALUE = 0 }; };
template <typename S, typename... Rest>
struct EmulatorCount<S, Rest...> { enum { VALUE = 1 + EmulatorCount<Rest...>::VALUE }; };
template <typename S, int M, typename... Rest>
struct EmulatorCount<metal::vec<S, M>, Rest...> { enum { VALUE = M + EmulatorCount<Rest...>::VALUE }; };
template <typename S, int M, typename... Rest>
struct EmulatorCount<metal::packed_vec<S, M>, Rest...> : EmulatorCount<metal::vec<S, M>, Rest...> {};

// clang's vectors have no constructors. preamble.h spells a call such as float4(a, b.xy, 1) so.
template <typename T, int N>
struct EmulatorVector {
  metal::vec<T, N> value = T(0);
  int count = 0;

  template <typename S>
  void add(S scalar) { value[count++] = T(scalar); }

  template <typename S, int M>
  void add(metal::vec<S, M> part) {
    for (int i = 0; i < M; ++i) add(S(part[i]));
  }

  template <typename S, int M>
  void add(metal::packed_vec<S, M> part) { add(metal::vec<S, M>(part)); }

  template <typename... Parts>
  static metal::vec<T, N> of(Parts... parts) {
    enum { GIVEN = EmulatorCount<Parts...>::VALUE };
    static_assert(GIVEN <= 1 || GIVEN == N, "a vector's constructor takes one scalar, or all components");
    EmulatorVector made;
    const int in_order[] = {0, (made.add(parts), 0)...};
    return made.count == 1 ? metal::vec<T, N>(made.value[0]) : made.value;
  }
};

#define VECTORS(T)                                                                              \
  typedef metal::vec<T, 2> T##2; typedef metal::vec<T, 3> T##3; typedef metal::vec<T, 4> T##4;  \
  typedef metal::packed_vec<T, 2> packed_##T##2; typedef metal::packed_vec<T, 3> packed_##T##3; \
  typedef metal::packed_vec<T, 4> packed_##T##4;
VECTORS(float) VECTORS(half) VECTORS(bfloat) VECTORS(char) VECTORS(uchar) VECTORS(short)
VECTORS(ushort) VECTORS(int) VECTORS(uint) VECTORS(long) VECTORS(ulong)
#undef VECTORS
