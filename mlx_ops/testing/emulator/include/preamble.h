// What MLX puts before every custom kernel, unmodified from its wheel.
#include "mlx/backend/metal/kernels/utils.h"

#include <metal_simdgroup_matrix>

#undef thread
#define thread __private

// Metal's vector constructors. See vectors.h.
#define float2(...) EmulatorVector<float, 2>::of(__VA_ARGS__)
#define float3(...) EmulatorVector<float, 3>::of(__VA_ARGS__)
#define float4(...) EmulatorVector<float, 4>::of(__VA_ARGS__)
#define half2(...) EmulatorVector<half, 2>::of(__VA_ARGS__)
#define half3(...) EmulatorVector<half, 3>::of(__VA_ARGS__)
#define half4(...) EmulatorVector<half, 4>::of(__VA_ARGS__)
#define bfloat2(...) EmulatorVector<bfloat, 2>::of(__VA_ARGS__)
#define bfloat3(...) EmulatorVector<bfloat, 3>::of(__VA_ARGS__)
#define bfloat4(...) EmulatorVector<bfloat, 4>::of(__VA_ARGS__)
#define short2(...) EmulatorVector<short, 2>::of(__VA_ARGS__)
#define short3(...) EmulatorVector<short, 3>::of(__VA_ARGS__)
#define short4(...) EmulatorVector<short, 4>::of(__VA_ARGS__)
#define ushort2(...) EmulatorVector<ushort, 2>::of(__VA_ARGS__)
#define ushort3(...) EmulatorVector<ushort, 3>::of(__VA_ARGS__)
#define ushort4(...) EmulatorVector<ushort, 4>::of(__VA_ARGS__)
#define int2(...) EmulatorVector<int, 2>::of(__VA_ARGS__)
#define int3(...) EmulatorVector<int, 3>::of(__VA_ARGS__)
#define int4(...) EmulatorVector<int, 4>::of(__VA_ARGS__)
#define uint2(...) EmulatorVector<uint, 2>::of(__VA_ARGS__)
#define uint3(...) EmulatorVector<uint, 3>::of(__VA_ARGS__)
#define uint4(...) EmulatorVector<uint, 4>::of(__VA_ARGS__)
#define ulong2(...) EmulatorVector<ulong, 2>::of(__VA_ARGS__)
#define ulong3(...) EmulatorVector<ulong, 3>::of(__VA_ARGS__)
#define ulong4(...) EmulatorVector<ulong, 4>::of(__VA_ARGS__)

#ifdef EMULATOR_LIBRARY
#include EMULATOR_LIBRARY
#endif

// What runner.cpp tells a thread: each attribute that a kernel may name.
struct EmulatorThread {
  uint thread_position_in_grid[3], thread_position_in_threadgroup[3], threadgroup_position_in_grid[3];
  uint threads_per_grid[3], threads_per_threadgroup[3], threadgroups_per_grid[3];
  uint thread_index_in_threadgroup, thread_index_in_simdgroup, simdgroup_index_in_threadgroup;
  uint dispatch_threads_per_threadgroup[3], simdgroups_per_threadgroup, threads_per_simdgroup;
};

extern "C" void emulator_enter(size_t frame);

inline uint emulator_attribute(uint value) { return value; }
inline uint3 emulator_attribute(const __global uint* value) { return uint3{value[0], value[1], value[2]}; }
