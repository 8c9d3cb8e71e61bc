// Makes addresses cheaper to find on compute capability 9, for the kernels that take whole heads and many queries.
// Kernels that dequantize, or take heads in slices, are up to a tenth slower with it.
#pragma once
#include "../blocks.h"

// These threadgroups have one axis.
#undef thread_index_in_simdgroup
#undef simdgroup_index_in_threadgroup
#define thread_index_in_simdgroup (threadIdx.x % 32)
#define simdgroup_index_in_threadgroup (threadIdx.x / 32)

#undef THREADGROUP_MEMORY
#define THREADGROUP_MEMORY(name, words) uint* const name = ops::memory_at_constant_address();

// These kernels have no register to spare, so a mask array's addresses are found again for each block.
#undef PLACE_IN_MASK_ARRAY
#define PLACE_IN_MASK_ARRAY(place) not_hoisted(place)

namespace ops {

// Threadgroup memory follows the 1024 bytes that CUDA reserves. The compiler would add the threadgroup's
// rank in its cluster to each address, and read that slow register again for each product. Our launches
// have no clusters, so the address is a constant.
inline uint* memory_at_constant_address() {
  extern __shared__ __align__(1024) uint memory[];
  if (__cvta_generic_to_shared(memory) != 1024) __trap();
  return (uint*)__cvta_shared_to_generic(1024);
}

}  // namespace ops
