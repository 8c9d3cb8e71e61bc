// What MLX puts before every custom kernel, unmodified from its wheel.
#include "mlx/backend/metal/kernels/utils.h"

#include <metal_simdgroup_matrix>

#undef thread
#define thread __private

#ifdef EMULATOR_LIBRARY
#include EMULATOR_LIBRARY
#endif

// What runner.cpp tells a thread: each attribute that a kernel may name.
struct EmulatorThread {
  uint thread_position_in_grid[3], thread_position_in_threadgroup[3], threadgroup_position_in_grid[3];
  uint threads_per_grid[3], threads_per_threadgroup[3], threadgroups_per_grid[3];
  uint thread_index_in_threadgroup, thread_index_in_simdgroup, simdgroup_index_in_threadgroup;
};

inline uint emulator_attribute(uint value) { return value; }
inline uint3 emulator_attribute(const __global uint* value) { return uint3{value[0], value[1], value[2]}; }
