// Fragments and tiles for CUDA, as matrix.h lists them. The products are in the files beside this.
#pragma once

#include "../device_matrix.h"
#include "../matrix.h"

// wgmma's swizzle works on address bits, so tiles must start at multiples of 1024 bytes.
#undef THREADGROUP_MEMORY
#define THREADGROUP_MEMORY(name, words) extern __shared__ __align__(1024) uint name[];

namespace ops {

enum { LANE_ROWS = 2, ROW_PARTNER = 2 };

template <int N>
using Accumulator = Fragments<N, LANE_ROWS>;

inline int lane_row(Place place) { return place.simdgroup * 16 + (place.lane >> 2); }
inline int lane_column(Place place) { return (place.lane & 3) * 2; }

template <int BYTES, typename T, int GROUP, int WIDTH>
inline bool allows_wide_loads(DeviceMatrix<const T*, GROUP, WIDTH> matrix) {
  const size_t strides = matrix.outer_stride | (GROUP > 1 ? matrix.inner_stride : 0);
  return matrix.column_stride == 1 && (size_t(matrix.base) | strides * sizeof(T)) % BYTES == 0;
}

template <typename T, int N>
inline void load_wide(Pack<T, N>& pack, const T* from) {
  pack = as_type<Pack<T, N>>(*(const Words<sizeof(T) * N / 4>*)from);
}

// from + count * stride, with a multiplication of 32 bits. The stride in bytes must fit 32 bits.
template <typename T>
inline const T* advanced(const T* from, uint count, uint stride) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(from) : "r"(count), "r"(stride * uint(sizeof(T))));
  return from;
}

// (bits & kept) | set, in one instruction. With two constants the compiler would emit two.
inline uint and_or(uint bits, uint kept, uint set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(kept), "r"(set));
  return bits;
}

inline __half2 pair_of(half, float x) { return __float2half2_rn(x); }
inline __nv_bfloat162 pair_of(bfloat, float x) { return __float2bfloat162_rn(x); }
inline bool is_bfloat(half) { return false; }
inline bool is_bfloat(bfloat) { return true; }

// Hides a value from the optimizer, so that nothing computed from it is hoisted out of a loop.
inline int not_hoisted(int x) {
  asm volatile("" : "+r"(x));
  return x;
}

inline Place not_hoisted(Place place) {
  place.lane = not_hoisted(place.lane), place.simdgroup = not_hoisted(place.simdgroup);
  return place;
}

// The same, so that an address is kept rather than computed again.
template <typename T>
inline const T* not_hoisted(const T* address) {
  asm volatile("" : "+l"(address));
  return address;
}

// Lets the compiler drop any later test of this.
inline void assume(bool fact) { __builtin_assume(fact); }

// Tells the compiler that all lanes have the same value, which then needs no register of their own.
inline int same_in_all_lanes(int x) { return __shfl_sync(~0u, x, 0); }

// Starts to copy one float, or else a zero. wait_for_tiles() waits for it.
inline void start_float_copy(uint* to, const float* from, bool exists) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(uint(__cvta_generic_to_shared(to))), "l"(from),
               "r"(exists ? 4 : 0)
               : "memory");
}

// A tile is a series of panels, each 128 bytes wide. In a panel's row, the 16-byte chunks are
// permuted by the row's number, so that the same chunk of 8 rows falls into 8 different banks.
template <typename T, int TILE_ROWS, int TILE_COLUMNS, int TILE_THREADS>
struct SharedTile {
  typedef T Element;
  enum { ROWS = TILE_ROWS, COLUMNS = TILE_COLUMNS, THREADS = TILE_THREADS };
  enum { CHUNK = 16 / sizeof(T), PANELS = (COLUMNS / CHUNK + 7) / 8, PANEL_BYTES = ROWS * 128 };
  enum { WORDS = PANELS * PANEL_BYTES / 4 };
  uint* memory;

  static inline uint offset(uint row, uint chunk) {
    return chunk / 8 * PANEL_BYTES + row * 128 + (chunk % 8 ^ row % 8) * 16;
  }

  inline uint address(uint row, uint chunk) const { return __cvta_generic_to_shared(memory) + offset(row, chunk); }

  inline T* pointer(uint row, uint column) const {
    return (T*)((char*)memory + offset(row, column / CHUNK)) + column % CHUNK;
  }

  static inline uint byte_at(uint row, uint column) { return offset(row, column / CHUNK); }
  inline SharedTile from_byte(uint byte) const { return {(uint*)((char*)memory + byte)}; }

  // The rest of the tile, from a row that is a multiple of 8 and a column that starts a panel.
  inline SharedTile from(int row, int column) const { return {memory + byte_at(row, column) / 4}; }

  inline void load_pair(int row, int column, float (&values)[2]) const {
    const Pack<T, 2> pair = as_type<Pack<T, 2>>(*(const Words<sizeof(T) / 2>*)pointer(row, column));
    values[0] = element(pair, 0), values[1] = element(pair, 1);
  }

  inline void store_pair(int row, int column, const float (&values)[2]) const { store(pointer(row, column), values); }
  inline void store_chunk(int row, int column, const float (&values)[CHUNK]) const {
    store(pointer(row, column), values);
  }

  // Stores scale * code + bias for the eight codes of 4 bits in a word. Scale and bias are exact in T.
  // It works on pairs of halves, and so takes half the instructions that floats would.
  enum { PAIRS_OF_HALVES = sizeof(T) == 2 };
  inline void store_nibbles(int row, int column, uint codes, float scale, float bias) const {
    if constexpr (PAIRS_OF_HALVES) {
      // From this number on, the type's last bit stands for 1.
      const auto base = pair_of(T(), is_bfloat(T()) ? 128.0f : 1024.0f);
      Words<4> words;
      UNROLL
      for (int i = 0; i < 4; ++i) {
        const uint bits = and_or(__byte_perm(codes, codes >> 4, 0x0400 + 0x0101 * i), 0x000f000f, as_type<uint>(base));
        const auto pair = __hsub2(as_type<decltype(pair_of(T(), 0.0f))>(bits), base);
        words.word[i] = as_type<uint>(__hfma2(pair, pair_of(T(), scale), pair_of(T(), bias)));
      }
      *(Words<4>*)pointer(row, column) = words;
    }
  }

  // Starts to copy a chunk from an aligned address, or else to fill it with zeros.
  inline void start_chunk(int row, int column, const T* from, bool exists) const {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address(row, column / CHUNK)), "l"(from),
                 "r"(exists ? 16 : 0)
                 : "memory");
  }

  // Takes the part of a matrix that starts at this row and column. What lies outside it is zero.
  template <typename Matrix>
  inline void start_load(Matrix from, int first_row, int first_column, Place place) const {
    if (from.columns() % CHUNK != 0 || !allows_wide_loads<16>(from.storage())) {
      return load_elements(from, first_row, first_column, place);
    }
    const uint chunk = uint(place.index()) % 8;
    if (COLUMNS < 8 * CHUNK && chunk * CHUNK >= COLUMNS) return;
    const int width = minimum(from.columns() - first_column, int(COLUMNS));
    UNROLL
    for (int pass = 0; pass < ROWS; pass += THREADS / 8) {
      const int row = pass + uint(place.index()) / 8;
      if (pass + THREADS / 8 > ROWS && row >= ROWS) continue;
      const T* line = from.row(first_row + row) + first_column + chunk * CHUNK;
      UNROLL
      for (int panel = 0; panel < PANELS; ++panel) {
        const int column = (8 * panel + chunk) * CHUNK;
        const bool is_column = 8 * (panel + 1) * CHUNK <= width || column < width;
        const T* source = is_column ? line + 8 * panel * CHUNK : from.storage().base;
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address(row, chunk) + panel * PANEL_BYTES),
                     "l"(source), "r"(is_column && first_row + row < from.rows ? 16 : 0)
                     : "memory");
      }
    }
  }

  // Loads rows that are strided or misaligned, an element at a time.
  template <typename Matrix>
  inline void load_elements(Matrix from, int first_row, int first_column, Place place) const {
    const int64_t stride = from.storage().column_stride;
    NO_UNROLL
    for (uint index = place.index(); index < ROWS * COLUMNS / CHUNK; index += THREADS) {
      const int row = index / (COLUMNS / CHUNK), column = index % (COLUMNS / CHUNK) * CHUNK;
      const int count = first_row + row < from.rows ? from.columns() - first_column - column : 0;
      const T* source = from.row(first_row + row) + (first_column + column) * stride;
      T items[CHUNK];
      UNROLL
      for (int i = 0; i < CHUNK; ++i, source += stride) items[i] = i < count ? *source : T(0.0f);
      Words<4> words;
      memcpy(&words, items, 16);
      *(Words<4>*)pointer(row, column) = words;
    }
  }
};

template <typename T, int ROWS, int COLUMNS, int THREADS>
using ResidentTile = SharedTile<T, ROWS, COLUMNS, THREADS>;

inline void publish_tiles() {
#if __CUDA_ARCH__ == 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");  // wgmma sees the tiles only after this.
#endif
  __syncthreads();
}

inline void wait_for_tiles() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  publish_tiles();
}

template <int PENDING>
inline void wait_for_batches() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
  publish_tiles();
}

// An accumulator rounded to a half type, as the left operand of products 16 columns deep.
template <typename T, int K>
struct HalfOperand {
  uint word[K / 16][4];

  inline HalfOperand(const Accumulator<K>& from) {
    UNROLL
    for (int i = 0; i < K / 8; ++i) {
      UNROLL
      for (int r = 0; r < 2; ++r) {
        alignas(4) T pair[2];
        round_pair(pair, from.at[i][r][0], from.at[i][r][1]);
        memcpy(&word[i / 2][i % 2 * 2 + r], pair, 4);
      }
    }
  }
};

// A left operand as the half-type instructions take it. A tile already is.
template <typename T, typename Tile>
inline Tile as_half_operand(const Tile& a) {
  return a;
}

template <typename T, int K>
inline HalfOperand<T, K> as_half_operand(const Accumulator<K>& a) {
  return HalfOperand<T, K>(a);
}

}  // namespace ops
