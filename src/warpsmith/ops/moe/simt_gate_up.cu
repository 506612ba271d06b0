// The MoE layer's first half by the SIMT GEMM: intermediate[assignment][i] = activate(gate_i . x, up_i . x).
//
// A block owns 64 intermediate values of one tile of assignments, and gathers their tokens as it loads. A lane ends
// with the gate and up accumulators of the same values, and a warp with 32 consecutive values. Those share a scale if
// the second half takes them in int8.
#include "ops/gemm/simt_gemm.cuh"
#include "ops/moe/common.cuh"

using namespace ws::simt;

constexpr int kTileTokens = TILE_TOKENS;
using Math = MATH;
using DownMath = DOWN_MATH;
using GateReader = GATE_READER;
using UpReader = UP_READER;
constexpr Activation kActivation = Activation::ACTIVATION;

constexpr int kValues = kLaneRows / 2;  // of a lane

extern "C" __global__ void __launch_bounds__(kThreads)
    simt_gate_up(Math::Activations x, SortedAssignments sorted, Projection gate, Projection up, float alpha,
                 float limit, DownMath::Activations intermediate) {
  pdl_wait_and_launch();
  if (int(blockIdx.y) >= *sorted.tile_count) return;  // the host knows only an upper bound
  const ExpertTile tile = sorted.tiles[blockIdx.y];
  const int* assignments = sorted.assignments + tile.first;
  const int first_row = blockIdx.x * kHalfRows;

  const SimtGemm<Math, GateReader, UpReader, kHidden, kTileTokens> gemm(
      {gate.weight, tile.expert, first_row, kIntermediate}, {up.weight, tile.expert, first_row, kIntermediate}, x,
      tile.size, [&](int i) { return assignments[i] / kTopK; });

  float gate_bias[kValues], up_bias[kValues];
  const auto row = [&](int i) { return first_row + i * kWarp + lane_index(); };
#pragma unroll
  for (int i = 0; i < kValues; ++i) {
    gate_bias[i] = gate.bias.at(tile.expert, ws::min(row(i), kIntermediate - 1));
    up_bias[i] = up.bias.at(tile.expert, ws::min(row(i), kIntermediate - 1));
  }
  gemm.each([&](int token, const float (&acc)[kLaneRows]) {
    const int64 start = int64{assignments[token]} * kIntermediate;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const float value = activate<kActivation>(acc[i] + gate_bias[i], acc[kValues + i] + up_bias[i], alpha, limit);
      if (kIntermediate % kHalfRows == 0 || row(i) < kIntermediate) intermediate.store(start + row(i), value);
    }
  });
}
