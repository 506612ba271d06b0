// A block owns a tile of the output, and each of its warps a part, summed in registers by mma.sync. Slices of both
// operands arrive through a ring of stages in shared memory, which cp.async fills ahead of the warps. From sm_80 on.
#include "warpsmith.h"

// A warp's part of the tile.
#define WARP_ROWS 32     // knob: 32, 64
#define WARP_COLUMNS 32  // knob: 32, 64
// Warps across the tile. There are two down it.
#define WARPS_ACROSS 2  // knob: 2, 4
// A slice's length along k.
#define DEPTH 32  // knob: 32, 64
// Slices in the ring.
#define STAGES 3  // knob: 2, 3, 4

constexpr int kRows = 2 * WARP_ROWS, kColumns = WARPS_ACROSS * WARP_COLUMNS, kThreads = 64 * WARPS_ACROSS;
constexpr int kPitch = DEPTH + 8;                    // the padding puts eight consecutive rows on different banks
constexpr int kStage = (kRows + kColumns) * kPitch;  // the rows of x, then those of the weight

using bf16 = ws::bfloat16;

__device__ void copy_async(bf16* to, const bf16* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(uint32_t(__cvta_generic_to_shared(to))), "l"(from)
               : "memory");
}

__device__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

__device__ void await_oldest_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory"); }

// A 16 by 16 square as four 8 by 8 ones: upper left, lower left, upper right, lower right.
__device__ void load_square(uint32_t (&to)[4], const bf16* corner) {
  const int lane = threadIdx.x % 32;
  const uint32_t address = __cvta_generic_to_shared(corner + lane % 16 * kPitch + lane / 16 * 8);
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(address)
               : "memory");
}

__device__ void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Rows past the last repeat it; their products are never stored.
template <int kCount>
__device__ void copy_rows(bf16* to, const bf16* from, int first, int last, int k) {
  constexpr int kPieces = DEPTH / 8;
#pragma unroll
  for (int pass = 0; pass < kCount * kPieces; pass += kThreads) {
    const int row = (pass + threadIdx.x) / kPieces, column = threadIdx.x % kPieces * 8;
    copy_async(to + row * kPitch + column, from + int64_t{min(first + row, last)} * k + column);
  }
}

__global__ void __launch_bounds__(kThreads) gemm(const bf16* x, const bf16* weight, bf16* y, int m, int n, int k) {
  extern __shared__ __align__(16) bf16 ring[];
  const int top = blockIdx.x * kRows, left = blockIdx.y * kColumns, slices = k / DEPTH;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int down = warp / WARPS_ACROSS * WARP_ROWS, across = warp % WARPS_ACROSS * WARP_COLUMNS;

  // A group is committed even when it is empty, so that the oldest is always STAGES - 2 behind.
  const auto fetch = [&](int slice) {
    if (slice < slices) {
      bf16* stage = ring + slice % STAGES * kStage;
      copy_rows<kRows>(stage, x + slice * DEPTH, top, m - 1, k);
      copy_rows<kColumns>(stage + kRows * kPitch, weight + slice * DEPTH, left, n - 1, k);
    }
    commit_copies();
  };
  for (int slice = 0; slice < STAGES - 1; ++slice) fetch(slice);

  float sums[WARP_ROWS / 16][WARP_COLUMNS / 8][4] = {};
  for (int slice = 0; slice < slices; ++slice) {
    await_oldest_copies();
    __syncthreads();  // this slice is whole, and every warp has left the one before, whose stage is filled next
    fetch(slice + STAGES - 1);
    const bf16* stage = ring + slice % STAGES * kStage;
#pragma unroll
    for (int step = 0; step < DEPTH; step += 16) {
      uint32_t a[WARP_ROWS / 16][4], b[4];
#pragma unroll
      for (int i = 0; i < WARP_ROWS / 16; ++i) load_square(a[i], stage + (down + 16 * i) * kPitch + step);
#pragma unroll
      for (int j = 0; j < WARP_COLUMNS / 16; ++j) {
        load_square(b, stage + (kRows + across + 16 * j) * kPitch + step);
#pragma unroll
        for (int i = 0; i < WARP_ROWS / 16; ++i) {
          mma(sums[i][2 * j], a[i], b[0], b[2]);
          mma(sums[i][2 * j + 1], a[i], b[1], b[3]);
        }
      }
    }
  }

  // Of each 16 by 8 product, a lane holds two neighbours in one row, and the two that are eight rows below.
#pragma unroll
  for (int i = 0; i < WARP_ROWS / 8; ++i) {
#pragma unroll
    for (int j = 0; j < WARP_COLUMNS / 8; ++j) {
      const int64_t row = top + down + 8 * i + lane / 4, column = left + across + 8 * j + lane % 4 * 2;
      const float* pair = &sums[i / 2][j][i % 2 * 2];
      if (row < m && column < n)
        *reinterpret_cast<__nv_bfloat162*>(y + row * n + column) = __floats2bfloat162_rn(pair[0], pair[1]);
    }
  }
}

void run(ws::Tensor x, ws::Tensor weight, ws::Tensor y, cudaStream_t stream) {
  const int m = x.size(0), k = x.size(1), n = weight.size(0);
  if (k % DEPTH || n % 2) throw std::invalid_argument("k should be a multiple of DEPTH, and n even");
  constexpr int kShared = STAGES * kStage * sizeof(bf16);
  cudaFuncSetAttribute(gemm, cudaFuncAttributeMaxDynamicSharedMemorySize, kShared);
  const dim3 grid((m + kRows - 1) / kRows, (n + kColumns - 1) / kColumns);
  gemm<<<grid, kThreads, kShared, stream>>>(x.data<bf16>(), weight.data<bf16>(), y.data<bf16>(), m, n, k);
}
