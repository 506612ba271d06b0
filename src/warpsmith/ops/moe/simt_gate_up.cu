// Prefill without tensor cores, first half: inner[pair][i] = activate(gate_i . x, up_i . x).
//
// A block owns 64 inner values of one tile of pairs, and gathers their tokens as it loads. A lane ends with the gate
// and up sums of the same values, and a warp with 32 consecutive ones: just what shares a scale, should the second
// half want them in int8.
#include "ops/moe/pair_tile.cuh"
#include "ops/staged_product.cuh"

using Arithmetic = ARITHMETIC;
using DownArithmetic = DOWN_ARITHMETIC;
using GateReader = GATE_READER;
using UpReader = UP_READER;
constexpr Activation kActivation = Activation::ACTIVATION;

constexpr int kValues = kLaneRows / 2;  // of a lane

extern "C" __global__ void __launch_bounds__(kThreads)
    simt_gate_up(Arithmetic::Activations x, Sorted sorted, Projection gate, Projection up, float alpha, float limit,
                 DownArithmetic::Activations inner) {
  pdl_wait_and_launch();
  const PairTile tile = sorted.tiles[blockIdx.y];
  if (tile.size == 0) return;
  const int* pairs = sorted.pairs + tile.first;
  const int first_row = blockIdx.x * kHalfRows;

  const StagedProduct<Arithmetic, GateReader, UpReader, kHidden> product(
      {gate.weight, tile.expert, first_row, kInner}, {up.weight, tile.expert, first_row, kInner}, x, tile.size,
      [&](int i) { return pairs[i] / kTopK; });

  float gate_bias[kValues], up_bias[kValues];
  const auto row = [&](int i) { return first_row + i * kWarp + lane_index(); };
#pragma unroll
  for (int i = 0; i < kValues; ++i) {
    gate_bias[i] = gate.bias.at(tile.expert, ws::min(row(i), kInner - 1));
    up_bias[i] = up.bias.at(tile.expert, ws::min(row(i), kInner - 1));
  }
  product.each([&](int token, const float (&sums)[kLaneRows]) {
    const int64 start = int64{pairs[token]} * kInner;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const float value = activate<kActivation>(sums[i] + gate_bias[i], sums[kValues + i] + up_bias[i], alpha, limit);
      if (kInner % kHalfRows == 0 || row(i) < kInner) inner.store(start + row(i), value);
    }
  });
}
