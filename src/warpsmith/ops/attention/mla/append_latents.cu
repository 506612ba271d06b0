// The prologue of MLA. For each token, one warp normalises the latent and adds it to the cache, one applies RoPE to the
// shared key and adds that, and one for each head applies RoPE to the end of its query.
#include "ops/attention/kv_cache.cuh"

using namespace ws;

using Input = INPUT;  // of the latents
constexpr int kRopeDim = ROPE_DIM, kKvLoraRank = kHeadDim - kRopeDim;
constexpr bool kInterleaved = INTERLEAVED;  // RoPE's pairs are neighbours, not halves
constexpr float kEpsilon = EPSILON;
constexpr int kWarps = WARPS;

template <class Type>
struct Rows {
  Type* address;
  int64 token_stride, head_stride;

  WS_DEVICE Type* at(int64 token, int head = 0) const { return address + token * token_stride + head * head_stride; }
};

template <class From, class To>
WS_DEVICE void rotate(const From* from, const Pair* angles, float scale, To* to) {
  for (int pair = lane_index(); pair < kRopeDim / 2; pair += kWarp) {
    const int low = kInterleaved ? 2 * pair : pair, high = low + (kInterleaved ? 1 : kRopeDim / 2);
    const float x = scale * to_float(from[low]), y = scale * to_float(from[high]);
    const auto [cosine, sine] = angles[pair];
    to[low] = rounded<To>(x * cosine - y * sine);
    to[high] = rounded<To>(y * cosine + x * sine);
  }
}

WS_DEVICE void normalise(const Input* from, const float* weight, KvElement* to) {
  constexpr int kEach = ceil_div(kKvLoraRank, kWarp);
  float weighted[kEach], squares = 0.0f;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int column = i * kWarp + lane_index();
    const float x = column < kKvLoraRank ? to_float(from[column]) : 0.0f;
    weighted[i] = column < kKvLoraRank ? x * weight[column] : 0.0f;
    squares += x * x;
  }
  const float scale = fast_rsqrt(warp_sum(squares) * (1.0f / kKvLoraRank) + kEpsilon);
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int column = i * kWarp + lane_index();
    if (column < kKvLoraRank) to[column] = rounded<KvElement>(weighted[i] * scale);
  }
}

// With no `sequences`, each token has its own row of the page table. `lengths` get the keys that each token sees: none
// for a padding row, whose position is outside the `context`.
extern "C" __global__ void __launch_bounds__(kWarps* kWarp)
    append_latents(Rows<const Element> queries, Rows<const Input> latents, const Pair* rope, const float* weight,
                   float key_scale, const int* positions, const int* sequences, const int* page_table,
                   int64 page_table_stride, int context, KvElement* cache, Rows<Element> rope_queries, int* lengths) {
  pdl_wait_and_launch();
  const int64 token = blockIdx.x;
  const int task = blockIdx.y * kWarps + warp_index(), position = positions[token];
  const bool padding = position < 0 || position >= context;
  if (task == 0 && lane_index() == 0) lengths[token] = padding ? 0 : position + 1;
  if (padding || task >= kQueryHeads + 2) return;

  const Pair* angles = rope + int64{position} * (kRopeDim / 2);
  if (task < kQueryHeads) return rotate(queries.at(token, task), angles, key_scale, rope_queries.at(token, task));
  const int64 page = page_table[(sequences ? sequences[token] : token) * page_table_stride + position / kPageSize];
  KvElement* row = cache + (page * kPageSize + position % kPageSize) * kHeadDim;
  if (task == kQueryHeads) return rotate(latents.at(token) + kKvLoraRank, angles, 1.0f / key_scale, row + kKvLoraRank);
  normalise(latents.at(token), weight, row);
}
