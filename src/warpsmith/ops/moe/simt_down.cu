// The MoE layer's second half by the SIMT GEMM: expert_out[assignment][h] = down_h . intermediate[assignment].
//
// A block owns 128 outputs of one tile of assignments. A token's lie in different blocks, so `moe_combine` adds them.
#include "ops/gemm/simt_gemm.cuh"
#include "ops/moe/common.cuh"

using namespace ws::simt;

constexpr int kTileTokens = TILE_TOKENS;
using Math = MATH;
using Reader = READER;

extern "C" __global__ void __launch_bounds__(kThreads)
    simt_down(Math::Activations intermediate, SortedAssignments sorted, Projection down, float* expert_out) {
  pdl_wait_and_launch();
  if (int(blockIdx.y) >= *sorted.tile_count) return;  // the host knows only an upper bound
  const ExpertTile tile = sorted.tiles[blockIdx.y];
  const int* assignments = sorted.assignments + tile.first;
  const int first_row = blockIdx.x * kRows;

  const SimtGemm<Math, Reader, Reader, kIntermediate, kTileTokens> gemm(
      {down.weight, tile.expert, first_row, kHidden}, {down.weight, tile.expert, first_row + kHalfRows, kHidden},
      intermediate, tile.size, [&](int i) { return assignments[i]; });

  gemm.each([&](int token, const float (&acc)[kLaneRows]) {
    float* out = expert_out + int64{assignments[token]} * kHidden;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const int row = first_row + i * kWarp + lane_index();
      if (kHidden % kRows == 0 || row < kHidden) out[row] = acc[i];
    }
  });
}
