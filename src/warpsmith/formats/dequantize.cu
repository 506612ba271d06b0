// Packed weights to plain ones. A lane decodes a vector, and its warp trades chunks through shared memory so that
// each store is 512 contiguous bytes: nearly all the traffic is these stores.
#include "formats/readers.cuh"

using namespace ws;

using Reader = READER;
using Out = OUTPUT;
constexpr int kWidth = WIDTH;                                    // of a row
constexpr int kWarps = WARPS, kLoadsInFlight = LOADS_IN_FLIGHT;  // a lane has kLoadsInFlight vectors in flight

using Vec = Vector<Out, Reader::kVec>;
constexpr int kRowVecs = kWidth / Reader::kVec;

// The grid is (a share of one expert's `vecs`, experts).
extern "C" __global__ void __launch_bounds__(kWarps* kWarp) dequantize(Matrix weight, uint32 vecs, uint128* out) {
  __shared__ uint128 trade[kWarps][kWarp][Vec::kChunks | 1];  // an odd stride keeps the writers in different banks
  const uint32 first = (blockIdx.x * kWarps + warp_index()) * kLoadsInFlight * kWarp;
  out += uint64{blockIdx.y} * vecs * Vec::kChunks;
  pdl_wait_and_launch();

  Reader packed[kLoadsInFlight];
#pragma unroll
  for (int step = 0; step < kLoadsInFlight; ++step) {
    const uint32 vec = ws::min(first + step * kWarp + lane_index(), vecs - 1);
    packed[step] = Reader::load(weight, blockIdx.y, vec / kRowVecs, vec % kRowVecs);
  }

#pragma unroll
  for (int step = 0; step < kLoadsInFlight; ++step) {
    sync_warp();
    float values[Reader::kVec];
    packed[step].decode(values);
    const Vec decoded = Vec::of(values);
#pragma unroll
    for (int i = 0; i < Vec::kChunks; ++i) trade[warp_index()][lane_index()][i] = decoded.chunk[i];
    sync_warp();
#pragma unroll
    for (int i = 0; i < Vec::kChunks; ++i) {
      const int owner = (i * kWarp + lane_index()) / Vec::kChunks, chunk = lane_index() % Vec::kChunks;
      const uint32 vec = first + step * kWarp + owner;
      if (vec < vecs) out[uint64{vec} * Vec::kChunks + chunk] = trade[warp_index()][owner][chunk];
    }
  }
}
