// The second half of a hyper-connection for a few tokens: x = mean over the streams of sigmoid(up @ silu(sums / S)) *
// n. A block owns 16 columns of x for up to eight tokens, and has a warp for each stream. One more writes `gates`.
#include "ops/hyper/weight_tile.cuh"

using namespace ws;

constexpr int kThreads = kStreams * kWarp;

WS_DEVICE void write_gates(const float* sums, int first_token, int tokens, float* gates) {
  pdl_wait_and_launch();
  const int token = first_token + lane_index(), stream = warp_index();
  if (lane_index() >= kTokens || token >= tokens) return;
  gates[token * kStreams + stream] =
      output_gate(sums + token * kStreams * kSums + kRankTiles * kTileRows + stream, kSums);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    hyper_up(const float* sums, const Element* normed, int tokens, Matrix up, Element* x, float* gates) {
  __shared__ StagedTokens<kRank> low_rank;
  __shared__ float terms[kStreams][kTokens][kTileRows];
  const int stream = warp_index(), first_column = blockIdx.x * kTileRows, first_token = blockIdx.y * kTokens;
  const auto token_of = [&](int t) { return ws::min(first_token + t, tokens - 1); };

  if (first_column >= kHidden) return write_gates(sums, first_token, tokens, gates);
  WeightTile<READER, kRank, 1> weights(up, stream * kHidden + first_column, (stream + 1) * kHidden - 1, 0);
  pdl_wait_and_launch();

  Element n[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int column = ws::min(first_column + result_row(i), kHidden - 1);
    n[i] = normed[(token_of(result_token(i) % kTokens) * kStreams + stream) * kHidden + column];
  }

  constexpr int kQuads = kTokens * kRank / 4;
#pragma unroll
  for (int first = 0; first < kQuads; first += kThreads) {
    const int quad = ws::min<int>(first + threadIdx.x, kQuads - 1), t = quad / (kRank / 4), at = quad % (kRank / 4) * 4;
    Vector<float, 4> parts[kStreams];
#pragma unroll
    for (int s = 0; s < kStreams; ++s)
      parts[s] = Vector<float, 4>::load(sums + (token_of(t) * kStreams + s) * kSums + at);
    if (first + kThreads >= kQuads) weights.unpack();
    float z[4] = {};
#pragma unroll
    for (int i = 0; i < 4 * kStreams; ++i) z[i % 4] = fmaf(parts[i / 4][i % 4], 1.0f / kStreams, z[i % 4]);
#pragma unroll
    for (float& value : z) value *= sigmoid(value);
    if (first + threadIdx.x < kQuads) Quad::of(z).store(&low_rank.row[t][at]);
  }
  sync_block();

  float logits[4];
  weights.multiply(low_rank, logits);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (result_token(i) < kTokens) terms[stream][result_token(i)][result_row(i)] = sigmoid(logits[i]) * to_float(n[i]);
  }
  sync_block();

  for (int i = threadIdx.x; i < kTokens * kTileRows; i += kThreads) {
    const int t = i / kTileRows, row = i % kTileRows, token = first_token + t;
    if (token >= tokens) break;
    float sum = 0.0f;
#pragma unroll
    for (int s = 0; s < kStreams; ++s) sum += terms[s][t][row];
    if (first_column + row < kHidden) x[token * kHidden + first_column + row] = from_float<Element>(sum / kStreams);
  }
}
