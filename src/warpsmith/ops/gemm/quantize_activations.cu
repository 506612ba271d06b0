// Quantises activations to int8 for DP4A. A warp owns a few consecutive slices of 32, and a lane one value of each.
#include "ops/gemm/simt_math.cuh"

using namespace ws;

using Element = ELEMENT;
constexpr int kWarps = WARPS, kLoadsInFlight = LOADS_IN_FLIGHT;  // a warp has kLoadsInFlight slices in flight

extern "C" __global__ void __launch_bounds__(kWarps* kWarp)
    quantize_activations(const Element* x, int64 slices, Dp4a::Activations quantized) {
  const int64 first = (int64{blockIdx.x} * kWarps + warp_index()) * kLoadsInFlight;
  pdl_wait_and_launch();

  Element values[kLoadsInFlight];
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; ++i) values[i] = x[ws::min(first + i, slices - 1) * kWarp + lane_index()];
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; ++i) {
    if (first + i < slices) quantized.store((first + i) * kWarp + lane_index(), to_float(values[i]));
  }
}
