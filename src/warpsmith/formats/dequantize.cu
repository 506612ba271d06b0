// Packed weights to plain ones. A lane decodes a run, and its warp trades pieces through shared memory so that
// each store is 512 contiguous bytes: nearly all the traffic is these stores.
#include "formats/readers.cuh"

using namespace ws;

using Reader = READER;
using Out = OUTPUT;
constexpr int kWidth = WIDTH;                  // of a row
constexpr int kWarps = WARPS, kDepth = DEPTH;  // a lane has kDepth runs in flight

using Run = Vector<Out, Reader::kRun>;
constexpr int kRowRuns = kWidth / Reader::kRun;

// The grid is (a share of one expert's `runs`, experts).
extern "C" __global__ void __launch_bounds__(kWarps* kWarp) dequantize(Matrix weight, uint32 runs, uint128* out) {
  __shared__ uint128 trade[kWarps][kWarp][Run::kPieces | 1];  // an odd stride keeps the writers in different banks
  const uint32 first = (blockIdx.x * kWarps + warp_index()) * kDepth * kWarp;
  out += uint64{blockIdx.y} * runs * Run::kPieces;
  pdl_wait_and_launch();

  Reader packed[kDepth];
#pragma unroll
  for (int step = 0; step < kDepth; ++step) {
    const uint32 run = ws::min(first + step * kWarp + lane_index(), runs - 1);
    packed[step] = Reader::load(weight, blockIdx.y, run / kRowRuns, run % kRowRuns);
  }

#pragma unroll
  for (int step = 0; step < kDepth; ++step) {
    sync_warp();
    float values[Reader::kRun];
    packed[step].decode(values);
    const Run decoded = Run::of(values);
#pragma unroll
    for (int i = 0; i < Run::kPieces; ++i) trade[warp_index()][lane_index()][i] = decoded.piece[i];
    sync_warp();
#pragma unroll
    for (int i = 0; i < Run::kPieces; ++i) {
      const int owner = (i * kWarp + lane_index()) / Run::kPieces, piece = lane_index() % Run::kPieces;
      const uint32 run = first + step * kWarp + owner;
      if (run < runs) out[uint64{run} * Run::kPieces + piece] = trade[warp_index()][owner][piece];
    }
  }
}
