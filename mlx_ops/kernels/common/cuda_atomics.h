// An atomic addition of 64-bit integers, for CUDA. metal_atomics.h has the same name.
#pragma once

namespace ops {

inline void atomic_add(int64_t* to, int64_t term) { atomicAdd((unsigned long long*)to, (unsigned long long)term); }

}  // namespace ops
