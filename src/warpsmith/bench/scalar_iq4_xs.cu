// IQ4_XS to BF16 in the plainest way, for `bench dequant` to compare with. A thread owns one weight: it reads the
// block as a file has it, and looks its code up in a table in memory.
#include "device.cuh"

using namespace ws;

constexpr int kThreads = THREADS;
constexpr int kBlockWeights = 256, kSpanWeights = 32;

struct Block {
  f16 scale;
  uint16 high_factors;  // two bits for each span
  unsigned char low_factors[kBlockWeights / kSpanWeights / 2];
  unsigned char codes[kBlockWeights / 2];  // a span's first half in the low nibbles, its second in the high
};
static_assert(sizeof(Block) == 136);

extern "C" __global__ void __launch_bounds__(kThreads)
    scalar_iq4_xs(const Block* blocks, const float* codebook, uint32 weights, bf16* out) {
  const uint32 weight = blockIdx.x * kThreads + threadIdx.x;
  pdl_wait_and_launch();
  if (weight >= weights) return;

  const Block& block = blocks[weight / kBlockWeights];
  const int span = weight % kBlockWeights / kSpanWeights, place = weight % kSpanWeights;
  const int low = block.low_factors[span / 2] >> 4 * (span % 2) & 15, high = block.high_factors >> 2 * span & 3;
  const int code = block.codes[16 * span + place % 16] >> 4 * (place / 16) & 15;
  out[weight] = from_float<bf16>(to_float(block.scale) * ((low | high << 4) - 32) * codebook[code]);
}
