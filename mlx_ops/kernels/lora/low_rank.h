// Matrix products in which one size, the rank, is tiny. They are bound by memory, so each makes
// one pass over its large array, in that array's own type, and computes in float32.
//
//   x, out    (rows, columns) of Config::Stored, with columns a multiple of WIDTH
//   low       (rows, RANK) of float
//   weight    (RANK, columns) of float
//
// The rows may span several axes. A thread takes one pack of columns in ROWS rows at a time.
#pragma once

#include "../common/tile.h"

namespace ops {

// low = scale * x @ weight.T. A threadgroup takes ROWS whole rows.
template <typename Config, typename Args>
inline void project_down(thread const Args& args, Place place, threadgroup uint* memory) {
  enum { RANK = Config::RANK, WIDTH = Config::WIDTH, ROWS = Config::ROWS, SUMS = ROWS * RANK };
  const int columns = args.x_shape.from_end(0), first = place.group() * ROWS;
  const int count = least(args.x_shape.template leading<int>(1) - first, int(ROWS));
  if (count <= 0) return;

  float sums[SUMS] = {};
  NO_UNROLL for (int column = place.index() * WIDTH; column < columns; column += place.width * WIDTH) {
    Tile<typename Config::Stored, WIDTH, ROWS> x = {};
    Tile<float, WIDTH, RANK> weight = {};
    x.load(args.x + (int64_t(first) * columns + column), columns, count * columns);
    weight.load(args.weight + column, columns, RANK * columns);
    UNROLL for (int k = 0; k < SUMS; ++k) {
      UNROLL for (int i = 0; i < WIDTH; ++i) sums[k] = fma(float(x.at(k / RANK, i)), weight.at(k % RANK, i), sums[k]);
    }
  }

  threadgroup float* partials = reinterpret_cast<threadgroup float*>(memory);
  UNROLL for (int k = 0; k < SUMS; ++k) {
    const float partial = simd_sum(sums[k]);
    if (place.lane == 0) partials[place.simdgroup * SUMS + k] = partial;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (place.index() >= count * RANK) return;
  float total = 0.0f;
  for (int s = 0; s < place.width / 32; ++s) total += partials[s * SUMS + place.index()];
  args.low[int64_t(first) * RANK + place.index()] = args.scale * total;
}

// In the other two kernels a thread keeps its pack of columns through a block of BLOCK_ROWS rows.
template <typename Config>
struct Block {
  int columns, column, first, end;

  inline Block(Shape low, Shape wide, Place place) thread
      : columns(wide.from_end(0)),
        column((place.x * place.width + place.index()) * Config::WIDTH),
        first(place.split_group() * Config::BLOCK_ROWS),
        end(least(first + Config::BLOCK_ROWS, low.leading<int>(1))) {}

  inline bool is_empty() const thread { return column >= columns || first >= end; }
  inline int64_t offset(int row) const thread { return int64_t(row) * columns + column; }

  // The limit for loading a tile that starts at `row`.
  inline int limit(int row) const thread { return (end - row) * columns; }
};

// out = x + scale * low @ weight, where x may be absent.
template <typename Config, typename Args>
inline void project_up(thread const Args& args, Place place, threadgroup uint*) {
  enum { RANK = Config::RANK, WIDTH = Config::WIDTH, ROWS = Config::ROWS };
  const Block<Config> block(args.low_shape, args.weight_shape, place);
  if (block.is_empty()) return;

  Tile<float, WIDTH, RANK> weight = {};
  weight.load(args.weight + block.column, block.columns, RANK * block.columns);
  NO_UNROLL for (int row = block.first; row < block.end; row += ROWS) {
    Tile<typename Config::Stored, WIDTH, ROWS> x = {};
    x.load(args.x + block.offset(row), block.columns, block.limit(row));
    float sums[ROWS][WIDTH] = {};
    UNROLL for (int p = 0; p < ROWS; ++p) {
      UNROLL for (int r = 0; r < RANK; ++r) {
        const float low = args.low[int64_t(least(row + p, block.end - 1)) * RANK + r];
        UNROLL for (int i = 0; i < WIDTH; ++i) sums[p][i] = fma(low, weight.at(r, i), sums[p][i]);
      }
    }
    UNROLL for (int p = 0; p < ROWS; ++p) {
      UNROLL for (int i = 0; i < WIDTH; ++i) sums[p][i] = fma(args.scale, sums[p][i], to_float(x.at(p, i)));
      if (row + p < block.end) store(args.out + block.offset(row + p), sums[p]);
    }
  }
}

// partials[block] = scale * low.T @ x, over the rows of each block. Their sum is a weight's gradient.
template <typename Config, typename Args>
inline void weight_gradient(thread const Args& args, Place place, threadgroup uint*) {
  enum { RANK = Config::RANK, WIDTH = Config::WIDTH, ROWS = Config::ROWS };
  const Block<Config> block(args.low_shape, args.x_shape, place);
  if (block.is_empty()) return;

  float sums[RANK][WIDTH] = {};
  NO_UNROLL for (int row = block.first; row < block.end; row += ROWS) {
    Tile<typename Config::Stored, WIDTH, ROWS> x = {};
    x.load(args.x + block.offset(row), block.columns, block.limit(row));
    UNROLL for (int p = 0; p < ROWS; ++p) {
      UNROLL for (int r = 0; r < RANK; ++r) {
        const float low = row + p < block.end ? args.low[int64_t(row + p) * RANK + r] : 0.0f;
        UNROLL for (int i = 0; i < WIDTH; ++i) sums[r][i] = fma(low, float(x.at(p, i)), sums[r][i]);
      }
    }
  }
  UNROLL for (int r = 0; r < RANK; ++r) {
    UNROLL for (int i = 0; i < WIDTH; ++i) sums[r][i] *= args.scale;
    store(args.partials + block.offset(place.split_group() * RANK + r), sums[r]);
  }
}

}  // namespace ops
