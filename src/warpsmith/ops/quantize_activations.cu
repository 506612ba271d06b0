// Activations to int8, for the DP4A product. A warp owns a few consecutive slices of 32, and a lane one value of each.
#include "ops/operands.cuh"

using namespace ws;

using Element = ELEMENT;
constexpr int kWarps = WARPS, kDepth = DEPTH;  // a warp has kDepth slices in flight

extern "C" __global__ void __launch_bounds__(kWarps* kWarp)
    quantize_activations(const Element* x, int64 slices, Dp4a::Activations rounded) {
  const int64 first = (int64{blockIdx.x} * kWarps + warp_index()) * kDepth;
  pdl_wait_and_launch();

  Element values[kDepth];
#pragma unroll
  for (int i = 0; i < kDepth; ++i) values[i] = x[ws::min(first + i, slices - 1) * kWarp + lane_index()];
#pragma unroll
  for (int i = 0; i < kDepth; ++i) {
    if (first + i < slices) rounded.store((first + i) * kWarp + lane_index(), to_float(values[i]));
  }
}
