// A block owns a tile of the output. One thread keeps a ring of stages full by TMA, and each warpgroup sums 64 rows
// of the tile by wgmma, straight from shared memory. Two barriers a stage say when it is full and when it is free.
// For sm_90a alone.
#include <cuda.h>

#include "warpsmith.h"

// Warpgroups that multiply.
#define GROUPS 2  // knob: 1, 2
// The tile's width.
#define COLUMNS 128  // knob: 128, 256
// Slices in the ring.
#define STAGES 3  // knob: 2, 3, 4
// Tiles in a column of the order in which blocks start, so that neighbours share operands in L2.
#define BAND 8  // knob: 1, 4, 8, 16

constexpr int kRows = 64 * GROUPS, kProducts = COLUMNS / 128, kThreads = 128 * GROUPS + 32;
constexpr int kDepth = 64, kRowBytes = 128;                 // a slice is as long as the widest swizzle
constexpr int kSwizzleBytes = 8 * kRowBytes;                // after which the pattern repeats
constexpr int kStageBytes = (kRows + COLUMNS) * kRowBytes;  // the rows of x, then those of the weight

__device__ uint32_t address_of(const void* shared) { return __cvta_generic_to_shared(shared); }

struct Barrier {
  uint64_t state;

  __device__ void start(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address_of(this)), "r"(arrivals) : "memory");
    asm volatile("fence.proxy.async;" ::: "memory");
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address_of(this)) : "memory");
  }
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address_of(this)), "r"(bytes)
                 : "memory");
  }
  // Until the barrier completes this lap of the ring, counting from zero.
  __device__ void await(int lap) {
    for (uint32_t done = 0; !done;) {
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                   : "=r"(done)
                   : "r"(address_of(this)), "r"(lap % 2)
                   : "memory");
    }
  }
};

__device__ void copy_box(uint32_t to, const CUtensorMap& map, int column, int row, Barrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
          to),
      "l"(&map), "r"(column), "r"(row), "r"(address_of(&full))
      : "memory");
}

// The start, the distance between sets of eight rows, and the 128-byte swizzle. Distances count 16 bytes.
__device__ uint64_t descriptor(uint32_t address) {
  return (address & 0x3ffff) >> 4 | uint64_t{1} << 16 | uint64_t{kSwizzleBytes >> 4} << 32 | uint64_t{1} << 62;
}

#define FOUR(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)

__device__ __forceinline__ void wgmma(float (&c)[64], uint32_t a, uint32_t b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "
      "%64, %65, 1, 1, 1, 0, 0;"
      : SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48)
      : "l"(descriptor(a)), "l"(descriptor(b))
      : "memory");
}

// Keeps the compiler from moving a use of the sums across this point, since it cannot see that wgmma is asynchronous.
__device__ __forceinline__ void pin(float (&sums)[kProducts][64]) {
#pragma unroll
  for (int j = 0; j < kProducts; ++j) {
    float (&c)[64] = sums[j];
    asm volatile("" : SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48)::"memory");
  }
}

__global__ void __launch_bounds__(kThreads)
    gemm(const __grid_constant__ CUtensorMap x, const __grid_constant__ CUtensorMap weight, ws::bfloat16* y, int m,
         int n, int k) {
  extern __shared__ char space[];
  __shared__ Barrier full[STAGES], empty[STAGES];
  const uint32_t ring = (address_of(space) + kSwizzleBytes - 1) / kSwizzleBytes * kSwizzleBytes;
  const int top = (blockIdx.z * BAND + blockIdx.x) * kRows, left = blockIdx.y * COLUMNS;
  const int slices = (k + kDepth - 1) / kDepth, warp = threadIdx.x / 32, lane = threadIdx.x % 32, group = warp / 4;
  if (top >= m) return;
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < STAGES; ++stage) full[stage].start(1), empty[stage].start(4 * GROUPS);
  }
  __syncthreads();

  if (group == GROUPS) {
    for (int slice = 0; lane == 0 && slice < slices; ++slice) {
      const int stage = slice % STAGES;
      if (slice >= STAGES) empty[stage].await(slice / STAGES - 1);
      full[stage].arrive_expecting(kStageBytes);  // what lies outside a matrix arrives as zeros
      copy_box(ring + stage * kStageBytes, x, slice * kDepth, top, full[stage]);
      copy_box(ring + stage * kStageBytes + kRows * kRowBytes, weight, slice * kDepth, left, full[stage]);
    }
    return;
  }

  float sums[kProducts][64] = {};
  pin(sums);
  for (int slice = 0; slice < slices; ++slice) {
    const uint32_t stage = ring + slice % STAGES * kStageBytes;
    full[slice % STAGES].await(slice / STAGES);
    __syncwarp();
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int step = 0; step < kRowBytes; step += 32) {
#pragma unroll
      for (int j = 0; j < kProducts; ++j) {
        wgmma(sums[j], stage + 64 * group * kRowBytes + step, stage + (kRows + 128 * j) * kRowBytes + step);
      }
    }
    // This slice stays in flight while the one before it is handed back.
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
    if (slice && lane == 0) empty[(slice - 1) % STAGES].arrive();
  }
  __syncwarp();
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(sums);

  // A warp has 16 rows. Of each 8 columns, a lane holds two neighbours in one row, and the two eight rows below.
#pragma unroll
  for (int i = 0; i < 64 * kProducts; i += 2) {
    const int64_t row = top + 16 * warp + i % 4 * 4 + lane / 4, column = left + i / 4 * 8 + lane % 4 * 2;
    const float* pair = &sums[i / 64][i % 64];
    if (row < m && column < n)
      *reinterpret_cast<__nv_bfloat162*>(y + row * n + column) = __floats2bfloat162_rn(pair[0], pair[1]);
  }
}

CUtensorMap boxes_of(ws::Tensor matrix, uint32_t rows) {
  const cuuint64_t sizes[] = {cuuint64_t(matrix.size(1)), cuuint64_t(matrix.size(0))}, pitch = 2 * sizes[0];
  const cuuint32_t box[] = {kDepth, rows}, steps[] = {1, 1};
  CUtensorMap map;
  if (cuTensorMapEncodeTiled(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, matrix.pointer, sizes, &pitch, box, steps,
                             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
    throw std::invalid_argument("TMA refuses the matrix; k should be a multiple of 8");
  }
  return map;
}

void run(ws::Tensor x, ws::Tensor weight, ws::Tensor y, cudaStream_t stream) {
  const int m = x.size(0), k = x.size(1), n = weight.size(0);
  if (n % 2) throw std::invalid_argument("n should be even");
  constexpr int kShared = STAGES * kStageBytes + kSwizzleBytes;
  cudaFuncSetAttribute(gemm, cudaFuncAttributeMaxDynamicSharedMemorySize, kShared);
  const dim3 grid(BAND, (n + COLUMNS - 1) / COLUMNS, (m + BAND * kRows - 1) / (BAND * kRows));
  gemm<<<grid, kThreads, kShared, stream>>>(boxes_of(x, kRows), boxes_of(weight, COLUMNS), y.data<ws::bfloat16>(), m, n,
                                            k);
}
