// An atomic addition of 64-bit integers, for Metal. cuda_atomics.h has the same name.
#pragma once

namespace ops {

// Metal adds only 32 bits at a time. Whichever addition overflows the low word carries into the high one.
inline void atomic_add(device int64_t* to, int64_t term) {
  device atomic_uint* words = reinterpret_cast<device atomic_uint*>(to);
  const uint low = uint(term), before = atomic_fetch_add_explicit(words, low, memory_order_relaxed);
  const uint high = uint(uint64_t(term) >> 32) + uint(before + low < low);
  if (high != 0) atomic_fetch_add_explicit(words + 1, high, memory_order_relaxed);
}

}  // namespace ops
