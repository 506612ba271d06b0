// Prefill attention on `mma.sync`, after FlashAttention-2.
//
// A block owns one work tile, and a warp one or two M tiles of its rows; with two, each key that it loads serves both.
// Shared memory has one tile of K and one of V, and each is refilled while the other is multiplied. That leaves room
// for a second block on the SM, whose MMAs run during this one's softmax.
#include "row_accumulator.cuh"

using namespace ws;

constexpr int kThreads = kWarps * kWarp;
constexpr int kColumns = ceil_div(kBlockDimV, 16) * 16;

using Accumulator = RowAccumulator<Output, kColumns>;
using Copier = TileCopier<kThreads, 4>;
using Keys = SmemTile<Query, kBlockN, kHeadDim>;
using Values = SmemTile<Output, kBlockN, kBlockDimV>;

struct SharedStorage {
  Queries queries;
  Keys keys;
  Values values;

  // An FP8 tile that has to be widened is staged behind the others. Only one is in flight at a time.
  using Narrow = SmemTile<KvElement, kBlockN, ws::max(kHeadDim, kBlockDimV)>;
  template <int kWidth>
  WS_DEVICE SmemTile<KvElement, kBlockN, kWidth>& narrow() {
    return *reinterpret_cast<SmemTile<KvElement, kBlockN, kWidth>*>(this + 1);
  }
};
static_assert(sizeof(SharedStorage) + (kSame<KvElement, e4m3> ? sizeof(SharedStorage::Narrow) : 0) == SHARED_BYTES);

template <class Element, int kWidth>
WS_DEVICE void request(const Copier& copier, SharedStorage& shared, SmemTile<Element, kBlockN, kWidth>& tile,
                       const View<const KvElement>& view, int first_key, int first_column = 0) {
  if constexpr (kSame<Element, KvElement>) {
    copier.load_kv(tile, view, first_key, first_column);
  } else {
    copier.load_kv(shared.narrow<kWidth>(), view, first_key, first_column);
  }
  cp_async_commit();
}

// After this the tile has landed, and every warp has finished with the other one.
template <class Element, int kWidth>
WS_DEVICE void receive(SharedStorage& shared, SmemTile<Element, kBlockN, kWidth>& tile) {
  cp_async_wait<0>();
  if constexpr (!kSame<Element, KvElement>) Copier::widen(shared.narrow<kWidth>(), tile);
  sync_block();
}

// Adds to 16 columns, whose operands are the halves of `b`.
template <class Element>
WS_DEVICE void mma_m16n16(float* c, const uint32 (&a)[4], const uint32 (&b)[4]) {
  mma<Element>(*reinterpret_cast<float (*)[4]>(c), a, {b[0], b[1]});
  mma<Element>(*reinterpret_cast<float (*)[4]>(c + 4), a, {b[2], b[3]});
}

// S = Q @ K^T
WS_DEVICE void qk_gemm(SharedStorage& shared, Accumulator::Scores (&scores)[kMTiles]) {
  const uint32 lane = lane_index();
#pragma unroll
  for (int step = 0; step < ceil_div(kHeadDim, kMmaK<Query>); ++step) {
    uint32 queries[kMTiles][4], keys[4];
#pragma unroll
    for (int m = 0; m < kMTiles; ++m) {
      const uint32 row = warp_index() * kMTiles * kMmaM + lane % 16;
      ldmatrix(queries[m], shared.queries.chunk(m * kMmaM, 2 * step, row, lane / 16));
    }
#pragma unroll
    for (int key = 0; key < kBlockN; key += 16) {
      ldmatrix(keys, shared.keys.chunk(key, 2 * step, lane / 16 * 8 + lane % 8, lane / 8 % 2));
#pragma unroll
      for (int m = 0; m < kMTiles; ++m) mma_m16n16<Query>(scores[m] + key / 2, queries[m], keys);
    }
  }
}

// O += P @ V
WS_DEVICE void pv_gemm(SharedStorage& shared, const Accumulator::Probs (&probs)[kMTiles], Accumulator (&acc)[kMTiles]) {
  const uint32 lane = lane_index();
#pragma unroll
  for (int step = 0; step < Accumulator::kSteps; ++step) {
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      uint32 values[4];
      ldmatrix<true>(values, shared.values.chunk(16 * step, column / 8, lane % 16, lane / 16));
#pragma unroll
      for (int m = 0; m < kMTiles; ++m) {
        mma_m16n16<Output>(acc[m].output + column / 2, probs[m][step], values);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) prefill_attention(AttentionParams params, float scale) {
  pdl_wait_and_launch();
  const WorkTile work = WorkTile::at(params, blockIdx.x);
  if (work.rows <= 0) return;

  SharedStorage& shared = *static_cast<SharedStorage*>(dynamic_shared());
  const Copier copier{params, work};
  if (work.tiles) {
    copier.load_queries(shared.queries);
    request(copier, shared, shared.keys, params.k, work.first_key);
  }
  Accumulator acc[kMTiles];
#pragma unroll
  for (int m = 0; m < kMTiles; ++m) acc[m].init(params, work, warp_index() * kMTiles + m, scale);

  for (int tile = 0; tile < work.tiles; ++tile) {
    const int first_key = work.tile_key(tile);
    receive(shared, shared.keys);
    request(copier, shared, shared.values, params.v, first_key, work.first_column());
    Accumulator::Scores scores[kMTiles] = {};
    qk_gemm(shared, scores);
    if (!work.unmasked.contains_tile(first_key)) {
#pragma unroll
      for (int m = 0; m < kMTiles; ++m) acc[m].mask(params, work, first_key, scores[m]);
    }
    Accumulator::Probs probs[kMTiles];
#pragma unroll
    for (int m = 0; m < kMTiles; ++m) {
      acc[m].exponentiate(scores[m]);
      acc[m].rescale();
      Accumulator::round(scores[m], probs[m]);
    }

    receive(shared, shared.values);
    if (tile + 1 < work.tiles) request(copier, shared, shared.keys, params.k, first_key + kBlockN);
    pv_gemm(shared, probs, acc);
  }
#pragma unroll
  for (int m = 0; m < kMTiles; ++m) acc[m].store(params, work);
}
