// Attention for many queries on Hopper, after FlashAttention-3. A block stays on its SM and takes one work
// after another. Its first warpgroup copies (pipeline.cuh), and each of the others owns 64 rows.
//
// The exponentials hide behind products in two ways. A warpgroup starts the scores of one tile together with the
// output of the tile before, and does the softmax of the first while the second runs. And the warpgroups take turns to
// start theirs, so that one's softmax falls beside another's products.
#include "band.cuh"
#include "pipeline.cuh"

using namespace ws;

constexpr bool kOverlap = OVERLAP;

constexpr int kWarpgroups = kWarps * kWarp / kWarpgroup;  // that multiply
constexpr int kThreads = (1 + kWarpgroups) * kWarpgroup;
constexpr int kCopyRegisters = kWarpgroups == 2 ? 56 : 32, kProductRegisters = kWarpgroups == 2 ? 224 : 160;
constexpr int kFirstTurnBarrier = kCopyBarrier + 1;
static_assert(kBands == 1 && (kWarpgroups == 2 || kWarpgroups == 3));
static_assert(sizeof(Shared) + kAtomAlignment <= SHARED_BYTES);

using Rows = Band<Query, kColumns>;

WS_DEVICE void wait_for_turn(int warpgroup) { named_barrier_sync(kFirstTurnBarrier + warpgroup, 2 * kWarpgroup); }
WS_DEVICE void pass_turn(int warpgroup) {
  named_barrier_arrive(kFirstTurnBarrier + (warpgroup + 1 == kWarpgroups ? 0 : warpgroup + 1), 2 * kWarpgroup);
}

// The operand at `place`, from one at the start of its slab: an addition, where a new descriptor takes four operations.
template <bool kTransposed>
WS_DEVICE Operand<kTransposed> moved(Operand<kTransposed> start, const void* slab, const uint128* place) {
  const uint32 low = uint32(start.descriptor) + (place - static_cast<const uint128*>(slab));
  return {start.descriptor >> 32 << 32 | low};
}

WS_DEVICE void start_scores(Shared& shared, int warpgroup, uint32 item, Rows::Scores& scores) {
  auto& queries = shared.queries;
  auto& keys = shared.keys[item % kStages];
  const auto a = k_major(queries.piece(warpgroup * kRows / kWarpgroups, 0));
  const auto b = k_major(keys.piece(0, 0));
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < ceil_div(kKeyWidth, kStepTerms<Query>); ++step) {
    wgmma<Query>(scores, moved(a, &queries, queries.piece(0, 2 * step)), moved(b, &keys, keys.piece(0, 2 * step)),
                 step > 0);
  }
  wgmma_commit();
}

WS_DEVICE void pin_output(Rows::Weights& weights, Rows& band) {
#pragma unroll
  for (int step = 0; step < Rows::kSteps; ++step) pin(weights[step]);
  pin(band.sums);
}

WS_DEVICE void start_output(Shared& shared, uint32 item, Rows::Weights& weights, Rows& band) {
  auto& values = shared.values[item % kStages];
  shared.value_ring.wait_for(item);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < Rows::kSteps; ++step) {
    const auto operand = [&] {
      if constexpr (kFp8Products) {
        return moved(k_major(values.piece(0, 0)), &values, values.piece(0, 2 * step));
      } else {
        return moved(mn_major(values.piece(0, 0), sizeof(values.panels[0])), &values, values.piece(16 * step, 0));
      }
    };
    wgmma<Query>(band.sums, weights[step], operand(), true);
  }
  wgmma_commit();
}

WS_DEVICE void finish_output(Shared& shared, uint32 item, Rows::Weights& weights, Rows& band) {
  wgmma_wait<0>();
  pin_output(weights, band);
  shared.value_ring.release(item);
}

// All the tiles of a work, of which there is at least one. The first is item `first_item` of the rings.
WS_DEVICE void attend(const Call& call, const Work& work, int tiles, uint32 first_item, int warpgroup, Shared& shared,
                      Rows& band) {
  const int first_key = uniform(work.first_key);
  const Range common{uniform(work.common.start), uniform(work.common.stop)};
  Rows::Weights weights;

  const auto softmax = [&](int tile, Rows::Scores& scores) {
    pin(scores);
    shared.key_ring.release(first_item + tile);
    if (tile + 1 == tiles) shared.query_ring.release(0);
    if (!common.holds_tile(first_key + tile * kKeys)) band.mask(call, work, first_key + tile * kKeys, scores);
    band.exponentiate(scores);
    pin(scores);
  };
  const auto weigh = [&](const Rows::Scores& scores) {
    Rows::round(scores, weights);
    band.rescale();
    pin_output(weights, band);
  };
  const auto weigh_alone = [&](int tile) {
    Rows::Scores scores;
    shared.key_ring.wait_for(first_item + tile);
    start_scores(shared, warpgroup, first_item + tile, scores);
    wgmma_wait<0>();
    softmax(tile, scores);
    weigh(scores);
  };
  const auto output_alone = [&](int tile) {
    start_output(shared, first_item + tile, weights, band);
    finish_output(shared, first_item + tile, weights, band);
  };

  if constexpr (kOverlap) {
    weigh_alone(0);
#pragma unroll 1
    for (int tile = 1; tile < tiles; ++tile) {
      const uint32 item = first_item + tile;
      Rows::Scores scores;
      shared.key_ring.wait_for(item);
      wait_for_turn(warpgroup);
      start_scores(shared, warpgroup, item, scores);
      start_output(shared, item - 1, weights, band);
      pass_turn(warpgroup);
      wgmma_wait<1>();
      softmax(tile, scores);
      // This returns at once. But it is a loop, and without one here ptxas waits for the output before the softmax.
      shared.value_ring.wait_for(item - 1);
      finish_output(shared, item - 1, weights, band);
      weigh(scores);
    }
    output_alone(tiles - 1);
  } else {
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      weigh_alone(tile);
      output_alone(tile);
    }
  }
}

WS_DEVICE void attend_works(const Call& call, float scale, int warpgroup, Shared& shared) {
  if (kOverlap && warpgroup + 1 == kWarpgroups) pass_turn(warpgroup);
  for (uint32 works = 0, items = 0;; ++works) {
    shared.query_ring.wait_for(works);
    const Work& work = shared.works[works % 2];
    if (uniform(work.rows) == 0) break;
    const int tiles = uniform(work.tiles);
    Rows band;
    band.start(call, work, warp_index() - kCopyWarps, scale);
    if (tiles) {
      attend(call, work, tiles, items, warpgroup, shared, band);
    } else {
      shared.query_ring.release(0);
    }
    band.store(call, work);
    items += tiles;
  }
  if (kOverlap && warpgroup == 0) wait_for_turn(warpgroup);  // which leaves no barrier half met
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    hopper_attention(const __grid_constant__ TensorMap key_map, const __grid_constant__ TensorMap value_map,
                     const __grid_constant__ Call call, float scale, uint32* taken) {
  Shared& shared = aligned_shared<Shared>();
  if (threadIdx.x == 0) shared.start();
  sync_block();
  pdl_wait_and_launch();
  if (const int warpgroup = uniform(threadIdx.x / kWarpgroup); warpgroup == 0) {
    reg_dealloc<kCopyRegisters>();
    feed_works(call, key_map, value_map, taken, shared);
  } else {
    reg_alloc<kProductRegisters>();
    attend_works(call, scale, warpgroup - 1, shared);
  }
}
