// Attention for many queries in one launch, on any GPU with `mma`.
//
// A block owns one work, and a warp one or two bands of its rows; with two, each key that it loads serves both. There
// is one tile of keys and one of values, and each is refilled while the other is multiplied. That leaves room for a
// second block on the SM, whose products fill the time of this one's softmax.
#include "band.cuh"

using namespace ws;

constexpr int kThreads = kWarps * kWarp;
constexpr int kColumns = ceil_div(kValueWidth, 16) * 16;

using Rows = Band<Output, kColumns>;
using Copies = Copier<kThreads, 4>;
using Keys = Slab<Query, kKeys, kKeyWidth>;
using Values = Slab<Output, kKeys, kValueWidth>;

struct Shared {
  Queries queries;
  Keys keys;
  Values values;

  // An FP8 tile that is multiplied in 16 bits waits after the others. Only one is on its way at a time.
  using Narrow = Slab<Cache, kKeys, ws::max(kKeyWidth, kValueWidth)>;
  template <int kWidth>
  WS_DEVICE Slab<Cache, kKeys, kWidth>& narrow() {
    return *reinterpret_cast<Slab<Cache, kKeys, kWidth>*>(this + 1);
  }
};
static_assert(sizeof(Shared) + (kSame<Cache, e4m3> ? sizeof(Shared::Narrow) : 0) == SHARED_BYTES);

template <class Element, int kWidth>
WS_DEVICE void request(const Copies& copies, Shared& shared, Slab<Element, kKeys, kWidth>& tile,
                       const View<const Cache>& view, int first_key, int first_column = 0) {
  if constexpr (kSame<Element, Cache>) {
    copies.start_tile(tile, view, first_key, first_column);
  } else {
    copies.start_tile(shared.narrow<kWidth>(), view, first_key, first_column);
  }
  cp_async_commit();
}

// After this the tile is there, and every warp has finished with the other one.
template <class Element, int kWidth>
WS_DEVICE void receive(Shared& shared, Slab<Element, kKeys, kWidth>& tile) {
  cp_async_wait<0>();
  if constexpr (!kSame<Element, Cache>) Copies::widen(shared.narrow<kWidth>(), tile);
  sync_block();
}

// Adds to 16 columns, whose operands are the halves of `b`.
template <class Element>
WS_DEVICE void multiply_sixteen(float* sums, const uint32 (&a)[4], const uint32 (&b)[4]) {
  mma<Element>(*reinterpret_cast<float (*)[4]>(sums), a, {b[0], b[1]});
  mma<Element>(*reinterpret_cast<float (*)[4]>(sums + 4), a, {b[2], b[3]});
}

WS_DEVICE void score(Shared& shared, Rows::Scores (&scores)[kBands]) {
  const uint32 lane = lane_index();
#pragma unroll
  for (int step = 0; step < ceil_div(kKeyWidth, kStepTerms<Query>); ++step) {
    uint32 queries[kBands][4], keys[4];
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const uint32 row = warp_index() * kBands * kBandRows + lane % 16;
      ldmatrix(queries[band], shared.queries.piece(band * kBandRows, 2 * step, row, lane / 16));
    }
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      ldmatrix(keys, shared.keys.piece(key, 2 * step, lane / 16 * 8 + lane % 8, lane / 8 % 2));
#pragma unroll
      for (int band = 0; band < kBands; ++band) multiply_sixteen<Query>(scores[band] + key / 2, queries[band], keys);
    }
  }
}

WS_DEVICE void mix(Shared& shared, const Rows::Weights (&weights)[kBands], Rows (&bands)[kBands]) {
  const uint32 lane = lane_index();
#pragma unroll
  for (int step = 0; step < Rows::kSteps; ++step) {
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      uint32 values[4];
      ldmatrix<true>(values, shared.values.piece(16 * step, column / 8, lane % 16, lane / 16));
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        multiply_sixteen<Output>(bands[band].sums + column / 2, weights[band][step], values);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) prefill_attention(Call call, float scale) {
  pdl_wait_and_launch();
  const Work work = Work::numbered(call, blockIdx.x);
  if (work.rows <= 0) return;

  Shared& shared = *static_cast<Shared*>(dynamic_shared());
  const Copies copies{call, work};
  if (work.tiles) {
    copies.start_queries(shared.queries);
    request(copies, shared, shared.keys, call.k, work.first_key);
  }
  Rows bands[kBands];
#pragma unroll
  for (int band = 0; band < kBands; ++band) bands[band].start(call, work, warp_index() * kBands + band, scale);

  for (int tile = 0; tile < work.tiles; ++tile) {
    const int first_key = work.tile_key(tile);
    receive(shared, shared.keys);
    request(copies, shared, shared.values, call.v, first_key, work.first_column());
    Rows::Scores scores[kBands] = {};
    score(shared, scores);
    if (!work.common.holds_tile(first_key)) {
#pragma unroll
      for (int band = 0; band < kBands; ++band) bands[band].mask(call, work, first_key, scores[band]);
    }
    Rows::Weights weights[kBands];
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      bands[band].exponentiate(scores[band]);
      bands[band].rescale();
      Rows::round(scores[band], weights[band]);
    }

    receive(shared, shared.values);
    if (tile + 1 < work.tiles) request(copies, shared, shared.keys, call.k, first_key + kKeys);
    mix(shared, weights, bands);
  }
#pragma unroll
  for (int band = 0; band < kBands; ++band) bands[band].store(call, work);
}
