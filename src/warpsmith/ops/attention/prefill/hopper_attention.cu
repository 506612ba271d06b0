// Prefill attention on Hopper, after FlashAttention-3. The kernel is persistent and warp-specialised: its first
// warpgroup is the producer (producer.cuh), and each of the others is a consumer that owns 64 rows.
//
// The exponentials hide behind wgmma in two ways. A consumer issues S = Q @ K^T for one KV tile, and with it the
// previous tile's O += P @ V, and does the softmax of the first while the second runs. And the consumers take turns to
// issue theirs (ping-pong), so that one's softmax falls beside another's wgmma.
#include "producer.cuh"
#include "row_accumulator.cuh"

using namespace ws;

constexpr bool kOverlap = OVERLAP;

constexpr int kConsumers = kWarps * kWarp / kWarpgroup;
constexpr int kThreads = (1 + kConsumers) * kWarpgroup;
constexpr int kProducerRegisters = kConsumers == 2 ? 56 : 32, kConsumerRegisters = kConsumers == 2 ? 224 : 160;
constexpr int kFirstTurnBarrier = kProducerBarrier + 1;
static_assert(kMTiles == 1 && (kConsumers == 2 || kConsumers == 3));
static_assert(sizeof(SharedStorage) + kAtomAlignment <= SHARED_BYTES);

using Accumulator = RowAccumulator<Query, kColumns>;

WS_DEVICE void wait_for_turn(int warpgroup) { named_barrier_sync(kFirstTurnBarrier + warpgroup, 2 * kWarpgroup); }
WS_DEVICE void pass_turn(int warpgroup) {
  named_barrier_arrive(kFirstTurnBarrier + (warpgroup + 1 == kConsumers ? 0 : warpgroup + 1), 2 * kWarpgroup);
}

// The descriptor of `address`, from that of its tile's start: one addition, where a new one takes four operations.
template <bool kTransposed>
WS_DEVICE Operand<kTransposed> advance(Operand<kTransposed> start, const void* tile, const uint128* address) {
  const uint32 low = uint32(start.descriptor) + (address - static_cast<const uint128*>(tile));
  return {start.descriptor >> 32 << 32 | low};
}

// S = Q @ K^T
WS_DEVICE void issue_qk(SharedStorage& shared, int warpgroup, uint32 item, Accumulator::Scores& scores) {
  auto& queries = shared.queries;
  auto& keys = shared.keys[item % kStages];
  const auto a = k_major(queries.chunk(warpgroup * kBlockM / kConsumers, 0));
  const auto b = k_major(keys.chunk(0, 0));
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < ceil_div(kHeadDim, kMmaK<Query>); ++step) {
    wgmma<Query>(scores, advance(a, &queries, queries.chunk(0, 2 * step)), advance(b, &keys, keys.chunk(0, 2 * step)),
                 step > 0);
  }
  wgmma_commit();
}

WS_DEVICE void pin_output(Accumulator::Probs& probs, Accumulator& acc) {
#pragma unroll
  for (int step = 0; step < Accumulator::kSteps; ++step) pin(probs[step]);
  pin(acc.output);
}

// O += P @ V
WS_DEVICE void issue_pv(SharedStorage& shared, uint32 item, Accumulator::Probs& probs, Accumulator& acc) {
  auto& values = shared.values[item % kStages];
  shared.v_pipeline.consumer_wait(item);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < Accumulator::kSteps; ++step) {
    const auto operand = [&] {
      if constexpr (kFp8Mma) {
        return advance(k_major(values.chunk(0, 0)), &values, values.chunk(0, 2 * step));
      } else {
        return advance(mn_major(values.chunk(0, 0), sizeof(values.atoms[0])), &values, values.chunk(16 * step, 0));
      }
    };
    wgmma<Query>(acc.output, probs[step], operand(), true);
  }
  wgmma_commit();
}

WS_DEVICE void wait_pv(SharedStorage& shared, uint32 item, Accumulator::Probs& probs, Accumulator& acc) {
  wgmma_wait<0>();
  pin_output(probs, acc);
  shared.v_pipeline.consumer_release(item);
}

// The mainloop over a work tile's KV tiles, of which there is at least one. The first is item `first_item` of the
// pipelines.
WS_DEVICE void mainloop(const AttentionParams& params, const WorkTile& work, int tiles, uint32 first_item,
                        int warpgroup, SharedStorage& shared, Accumulator& acc) {
  const int first_key = uniform(work.first_key);
  const Range unmasked{uniform(work.unmasked.start), uniform(work.unmasked.stop)};
  Accumulator::Probs probs;

  const auto softmax = [&](int tile, Accumulator::Scores& scores) {
    pin(scores);
    shared.k_pipeline.consumer_release(first_item + tile);
    if (tile + 1 == tiles) shared.q_pipeline.consumer_release(0);
    if (!unmasked.contains_tile(first_key + tile * kBlockN)) acc.mask(params, work, first_key + tile * kBlockN, scores);
    acc.exponentiate(scores);
    pin(scores);
  };
  const auto round_and_rescale = [&](const Accumulator::Scores& scores) {
    Accumulator::round(scores, probs);
    acc.rescale();
    pin_output(probs, acc);
  };
  const auto qk_and_softmax = [&](int tile) {
    Accumulator::Scores scores;
    shared.k_pipeline.consumer_wait(first_item + tile);
    issue_qk(shared, warpgroup, first_item + tile, scores);
    wgmma_wait<0>();
    softmax(tile, scores);
    round_and_rescale(scores);
  };
  const auto pv = [&](int tile) {
    issue_pv(shared, first_item + tile, probs, acc);
    wait_pv(shared, first_item + tile, probs, acc);
  };

  if constexpr (kOverlap) {
    qk_and_softmax(0);
#pragma unroll 1
    for (int tile = 1; tile < tiles; ++tile) {
      const uint32 item = first_item + tile;
      Accumulator::Scores scores;
      shared.k_pipeline.consumer_wait(item);
      wait_for_turn(warpgroup);
      issue_qk(shared, warpgroup, item, scores);
      issue_pv(shared, item - 1, probs, acc);
      pass_turn(warpgroup);
      wgmma_wait<1>();
      softmax(tile, scores);
      // This wait returns at once. But it is a loop, and without one here ptxas waits for P @ V before the softmax.
      shared.v_pipeline.consumer_wait(item - 1);
      wait_pv(shared, item - 1, probs, acc);
      round_and_rescale(scores);
    }
    pv(tiles - 1);
  } else {
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      qk_and_softmax(tile);
      pv(tile);
    }
  }
}

WS_DEVICE void consume(const AttentionParams& params, float scale, int warpgroup, SharedStorage& shared) {
  if (kOverlap && warpgroup + 1 == kConsumers) pass_turn(warpgroup);
  for (uint32 works = 0, items = 0;; ++works) {
    shared.q_pipeline.consumer_wait(works);
    const WorkTile& work = shared.works[works % 2];
    if (uniform(work.rows) == 0) break;
    const int tiles = uniform(work.tiles);
    Accumulator acc;
    acc.init(params, work, warp_index() - kProducerWarps, scale);
    if (tiles) {
      mainloop(params, work, tiles, items, warpgroup, shared, acc);
    } else {
      shared.q_pipeline.consumer_release(0);
    }
    acc.store(params, work);
    items += tiles;
  }
  if (kOverlap && warpgroup == 0) wait_for_turn(warpgroup);  // so that no barrier is left with a pending arrival
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    hopper_attention(const __grid_constant__ TensorMap key_map, const __grid_constant__ TensorMap value_map,
                     const __grid_constant__ AttentionParams params, float scale, uint32* tile_counter) {
  SharedStorage& shared = aligned_shared<SharedStorage>();
  if (threadIdx.x == 0) shared.init();
  sync_block();
  pdl_wait_and_launch();
  if (const int warpgroup = uniform(threadIdx.x / kWarpgroup); warpgroup == 0) {
    reg_dealloc<kProducerRegisters>();
    produce(params, key_map, value_map, tile_counter, shared);
  } else {
    reg_alloc<kConsumerRegisters>();
    consume(params, scale, warpgroup - 1, shared);
  }
}
