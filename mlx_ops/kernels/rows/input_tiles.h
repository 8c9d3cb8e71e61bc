// A thread's tiles of `x` and of the optional second array `y`, which are always read together.
#pragma once

#include "../common/tile.h"

namespace ops {

// A tile that will be needed twice may wait in threadgroup memory. There each thread has slots of
// 16 bytes, one for each pack, and reads only its own, so the cache needs no barrier.
template <typename Config>
struct InputTiles {
  typedef Tile<typename Config::X, Config::WIDTH, Config::PACKS> XTile;
  typedef Tile<typename Config::Y, Config::WIDTH, Config::PACKS> YTile;

  XTile x;
  YTile y;

  template <typename Args, typename Offset, typename I>
  inline void load(thread const Args& args, Offset offset, I step, I limit) thread {
    x.load(args.x + offset, step, limit);
    y.load(args.y + offset, step, limit);
  }

  // `cache` is this thread's first slot, and its slots are `pitch` words apart.
  template <typename Args, typename Offset, typename I>
  inline void start_caching(threadgroup uint* cache, int pitch, int tile, thread const Args& args, Offset offset,
                            I step, I limit) thread {
    x.start_caching(x_slots(cache, pitch, tile), pitch, args.x + offset, step, limit);
    y.start_caching(x_slots(cache, pitch, tile) + Config::PACKS * pitch, pitch, args.y + offset, step, limit);
  }

  template <typename I>
  inline void load_cached(threadgroup uint* cache, int pitch, int tile, I step, I limit) thread {
    x.load_cached(x_slots(cache, pitch, tile), pitch, step, limit);
    y.load_cached(x_slots(cache, pitch, tile) + Config::PACKS * pitch, pitch, step, limit);
  }

  static inline threadgroup uint* x_slots(threadgroup uint* cache, int pitch, int tile) {
    return cache + tile * (int(XTile::CACHE_PACKS) + int(YTile::CACHE_PACKS)) * pitch;
  }
};

}  // namespace ops
