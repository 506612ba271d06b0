// The little that the kernels take from the header that hiprtc builds in, so that a plain clang can stand in for it.
#pragma once

#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __launch_bounds__(threads, ...) \
  __attribute__((amdgpu_flat_work_group_size(1, threads) __VA_OPT__(, amdgpu_waves_per_eu(__VA_ARGS__))))

struct Dim3 {
  unsigned x, y, z;
};
#define EACH_AXIS(name) \
  (Dim3{__builtin_amdgcn_##name##_x(), __builtin_amdgcn_##name##_y(), __builtin_amdgcn_##name##_z()})
#define threadIdx EACH_AXIS(workitem_id)
#define blockIdx EACH_AXIS(workgroup_id)
#define blockDim EACH_AXIS(workgroup_size)

__device__ inline Dim3 blocks_in_grid() {
  const Dim3 threads = EACH_AXIS(grid_size), block = blockDim;
  return {threads.x / block.x, threads.y / block.y, threads.z / block.z};
}
#define gridDim blocks_in_grid()

__device__ inline float fabsf(float x) { return __builtin_fabsf(x); }
__device__ inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
__device__ inline float fmaxf(float a, float b) { return __builtin_fmaxf(a, b); }
__device__ inline float fminf(float a, float b) { return __builtin_fminf(a, b); }

// ROCm's comes from its device library. This code is read and never run, so any function of x will do.
__device__ inline float erff(float x) { return x * __builtin_amdgcn_rsqf(1.0f + x * x); }
