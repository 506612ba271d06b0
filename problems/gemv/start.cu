// A warp owns one weight row and a few tokens. It streams the row once, past the L1 cache, where the tokens stay.
#include "warpsmith.h"

// Warps in a block.
#define WARPS 4  // knob: 2, 4, 8, 16
// Tokens that share each load of a weight.
#define TOKENS 2  // knob: 1, 2, 4, 8
// Loads in flight for each thread.
#define UNROLL 2  // knob: 1, 2, 4, 8

constexpr int kUnroll = UNROLL;  // a pragma does not expand macros

struct alignas(16) Pack {
  uint32_t pairs[4];  // of BF16 values
};

__device__ Pack load_once(const Pack* address) {
  Pack pack;
  asm("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
      : "=r"(pack.pairs[0]), "=r"(pack.pairs[1]), "=r"(pack.pairs[2]), "=r"(pack.pairs[3])
      : "l"(address));
  return pack;
}

// A BF16 value is the upper half of its float.
__device__ float dot(Pack a, Pack b, float sum) {
  for (int j = 0; j < 4; ++j) {
    sum += __uint_as_float(a.pairs[j] << 16) * __uint_as_float(b.pairs[j] << 16);
    sum += __uint_as_float(a.pairs[j] & 0xffff0000) * __uint_as_float(b.pairs[j] & 0xffff0000);
  }
  return sum;
}

__global__ void __launch_bounds__(32 * WARPS)
    gemv(const Pack* __restrict__ x, const Pack* weight, ws::bfloat16* __restrict__ y, int tokens, int n, int packs) {
  const int lane = threadIdx.x % 32, first = blockIdx.x * TOKENS;
  const int64_t row = blockIdx.y * WARPS + threadIdx.x / 32;
  if (row >= n) return;
  float sums[TOKENS] = {};
#pragma unroll kUnroll
  for (int i = lane; i < packs; i += 32) {
    const Pack weights = load_once(weight + row * packs + i);
    for (int token = 0; token < TOKENS; ++token) {
      if (first + token < tokens) sums[token] = dot(weights, x[(first + token) * packs + i], sums[token]);
    }
  }
  for (int token = 0; token < TOKENS; ++token) {
    for (int offset = 16; offset; offset /= 2) sums[token] += __shfl_xor_sync(~0u, sums[token], offset);
    if (lane == 0 && first + token < tokens) y[int64_t{first + token} * n + row] = sums[token];
  }
}

void run(ws::Tensor x, ws::Tensor weight, ws::Tensor y, cudaStream_t stream) {
  const int tokens = x.size(0), k = x.size(1), n = weight.size(0);
  if (k % 8) throw std::invalid_argument("k should be a multiple of 8");
  const dim3 grid((tokens + TOKENS - 1) / TOKENS,
                  (n + WARPS - 1) / WARPS);  // a row's readers run together, and share L2
  gemv<<<grid, 32 * WARPS, 0, stream>>>(x.data<Pack>(), weight.data<Pack>(), y.data<ws::bfloat16>(), tokens, n, k / 8);
}
