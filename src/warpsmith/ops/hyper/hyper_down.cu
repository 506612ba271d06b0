// The first half of a hyper-connection for a few tokens: n = norm(values + gates * update), then down @ n and
// inject @ n. A block owns (16 rows, the columns of one stream, up to eight tokens), so it needs only that stream's
// norm. `hyper_up` adds up the streams' parts.
#include "ops/hyper/weight_tile.cuh"

using namespace ws;

using Stream = NormedStream<kTokens>;

extern "C" __global__ void __launch_bounds__(Stream::kThreads)
    hyper_down(Streams streams, int tokens, const float* norm_weight, Matrix down, const Element* inject,
               Element* normed, float* sums) {
  __shared__ StagedTokens<kHidden> n;
  __shared__ float partial[Stream::kWarps][kTokens][kTileRows];
  const int tile = blockIdx.x, stream = blockIdx.y, first_token = blockIdx.z * kTokens;

  float results[4] = {};
  const auto multiply = [&](auto weights) {
    Stream prologue(norm_weight, stream);
    pdl_wait_and_launch();
    prologue.run(
        streams, first_token, tokens, tile == 0, normed, [&] { weights.unpack(); },
        [&](int token, int column, Quad quad) { quad.store(&n.row[token][column]); });
    sync_block();
    weights.multiply(n, results);
  };
  if (tile < kRankTiles) {
    multiply(WeightTile<READER, kHidden, Stream::kWarps>(down, tile * kTileRows, kRank - 1, stream * kHidden));
  } else if constexpr (kInjects) {
    const Matrix matrix{inject, nullptr, 0, kStreams * kHidden};
    multiply(WeightTile<Dense<Element>, kHidden, Stream::kWarps>(matrix, 0, kStreams - 1, stream * kHidden));
  }

#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (result_token(i) < kTokens) partial[warp_index()][result_token(i)][result_row(i)] = results[i];
  }
  sync_block();
  const int token = threadIdx.x / kTileRows, row = threadIdx.x % kTileRows;
  if (token >= kTokens || first_token + token >= tokens) return;
  float sum = 0.0f;
#pragma unroll
  for (int warp = 0; warp < Stream::kWarps; ++warp) sum += partial[warp][token][row];
  sums[((first_token + token) * kStreams + stream) * kSums + tile * kTileRows + row] = sum;
}
