// The GEMM's warp-specialised mainloop on wgmma. The first warpgroups are the producers, and each of the others is a
// consumer that owns 64 rows of the tile. Each stage has a full and an empty barrier.
//
// One producer has a single warp for each of the SM's schedulers, too few to hide the latency of dequantising. So
// quantised weights get several, which fill the stages in turn.
#pragma once

namespace ws::gemm {

static_assert(kProducerGroups <= kStages);  // or one could wait for a phase that is two ahead

// The warpgroups start with equal shares of the registers, and ptxas wants each instruction to fit in one share.
constexpr int kGroups = kProducerGroups + kConsumerGroups, kShare = 512 / kGroups / 8 * 8;
constexpr int kMmaN = kGroups > 3 ? ws::min(kBlockN, 128) : kBlockN;

constexpr int kTileQueue = 16;
static_assert(kTileQueue > kStages + kProducerGroups);  // the producers are at most that many tiles ahead

struct SharedStorage {
  Stage stages[kStages];
  Barrier full[kStages], empty[kStages];
  Tile tiles[kTileQueue];  // each arrives with its first K tile; one with no K tiles ends the work
  int tickets[2];          // a tile's number, on its way from one producer thread to all
};

template <class Problem>
constexpr int kLoadKindsOf = TileIterator<Problem>::LoadFragment::kLoadKinds;

// If TMA does all the loading, one thread drives it.
template <class Problem>
constexpr int kActiveProducers = kLoadKindsOf<Problem> == kByTma ? 1 : kProducers;

// Blocks take their tiles from a counter. So neighbouring tiles start together however long the earlier ones took, and
// find each other's operands in L2. Each tile counts once, and the last to do so leaves the counter at zero.
template <int kCallers>
struct DynamicScheduler {
  static constexpr int kBarrier = 1;
  uint32* tile_counter;
  SharedStorage& shared;
  int ticket = 0, last = 0, turn = 0;

  WS_DEVICE void prepare(int tiles) {
    if (threadIdx.x == 0) ticket = atomic_add(tile_counter, 1u), last = tiles - 1;
  }

  WS_DEVICE int after(int) {
    if (threadIdx.x == 0 && ticket == last) *tile_counter = 0;
    if constexpr (kCallers > 1) {
      turn ^= 1;
      if (threadIdx.x == 0) shared.tickets[turn] = ticket;
      named_barrier_sync(kBarrier, kCallers);
      ticket = shared.tickets[turn];
    }
    return gridDim.x + ticket;
  }
};

template <class Problem>
WS_DEVICE auto tile_iterator(const Problem& problem, SharedStorage& shared, int group) {
  if constexpr (Problem::kDynamic) {
    using Scheduler = DynamicScheduler<kProducerGroups * kActiveProducers<Problem>>;
    return TileIterator(problem, Scheduler{problem.tile_counter(), shared}, group);
  } else {
    return TileIterator(problem, StaticScheduler{}, group);
  }
}

template <class Problem>
WS_DEVICE void produce(const Problem& problem, SharedStorage& shared, int group) {
  PipelineState state = {group};
  auto iterator = tile_iterator(problem, shared, group);
  const auto queued = [&]() -> Tile& { return shared.tiles[iterator.tiles_passed() % kTileQueue]; };
#pragma unroll 1
  for (; iterator.more(); state.advance(kProducerGroups)) {
    if (iterator.starts_tile() && producer_index() == 0) queued() = iterator.tile();
    const auto fragment = iterator.take();
    Barrier& full = shared.full[state.stage];
    shared.empty[state.stage].wait(state.phase - 1);
    fragment.store(shared.stages[state.stage].a.chunks, full);
    if constexpr (kLoadKindsOf<Problem> & kByCpAsync) full.expect_cp_async();
    if constexpr (kLoadKindsOf<Problem> & kByStores) fence_proxy_async();
    full.arrive();
  }
  if (!iterator.starts_tile()) return;
  shared.empty[state.stage].wait(state.phase - 1);
  if (producer_index() == 0) queued().k_tiles = 0;
  shared.full[state.stage].arrive();
}

template <bool kMnMajor>
WS_DEVICE auto smem_descriptor(const uint128* first, int step) {
  if constexpr (kMnMajor) {
    return mn_major(first, sizeof(SwizzledAtom<kBlockK>)).after(step * kMmaK * kLineChunks);
  } else {
    return k_major(first).after(step * kMmaK / kChunkElements);
  }
}

template <class Problem>
WS_DEVICE void consume(const Problem& problem, SharedStorage& shared, int row) {
  const auto release = [&](int stage) {
    if (lane_index() == 0) shared.empty[stage].arrive();
  };
  PipelineState state;
  for (uint32 count = 0;; ++count) {
    shared.full[state.stage].wait(state.phase);
    Tile tile = shared.tiles[count % kTileQueue];
    tile.k_tiles = uniform(tile.k_tiles), tile.rows = uniform(tile.rows);
    if (tile.k_tiles == 0) return;
    if (kConsumerGroups > 1 && row >= tile.rows) {  // the other warpgroup then has the tensor cores to itself
      for (int k_tile = 0; k_tile < tile.k_tiles; ++k_tile, state.advance()) {
        shared.full[state.stage].wait(state.phase);
        sync_warp();
        release(state.stage);
      }
      continue;
    }

    float acc[kBlockN / 2] = {};
    int previous = 0;
#pragma unroll 1
    for (int k_tile = 0; k_tile < tile.k_tiles; ++k_tile, previous = state.stage, state.advance()) {
      const Stage& stage = shared.stages[state.stage];
      shared.full[state.stage].wait(state.phase);
      pin(acc);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < kBlockK / kMmaK; ++step) {
#pragma unroll
        for (int n = 0; n < kBlockN; n += kMmaN) {
          wgmma<Element>(reinterpret_cast<float (&)[kMmaN / 2]>(acc[n / 2]),
                         smem_descriptor<Problem::kMnMajorA>(stage.a.chunk(row, 0), step),
                         smem_descriptor<Problem::kMnMajorB>(stage.b.chunk(n, 0), step), true);
        }
      }
      wgmma_commit();
      wgmma_wait<1>();  // this K tile stays in flight while the one before it is released
      if (k_tile) release(previous);
    }
    wgmma_wait<0>();
    pin(acc);
    release(previous);
    const int warp_row = row + warp_index() % 4 * 16;
    if (warp_row < tile.rows) run_epilogue(problem, tile, warp_row, 0, acc);
  }
}

template <class Problem>
WS_DEVICE void run_gemm(const Problem& problem) {
  // A share is too small for 128 accumulators and an epilogue.
  constexpr bool kReallocate = kGroups > 2 && kBlockN > 128;
  constexpr int kDequantRegisters = kGroups == 3 ? 120 : kConsumerGroups == 1 ? 104 : 88;
  constexpr int kProducerRegisters = kLoadKindsOf<Problem> == kByTma     ? 40
                                     : kLoadKindsOf<Problem> & kByStores ? kDequantRegisters
                                                                         : 88;
  constexpr int kLeft = kGroups * kShare - kProducerGroups * kProducerRegisters;
  static_assert(kProducerGroups == 1 || kActiveProducers<Problem> == kProducers);

  SharedStorage& shared = aligned_shared<SharedStorage>();
  if (threadIdx.x < kStages) {
    shared.full[threadIdx.x].start(kActiveProducers<Problem>);
    shared.empty[threadIdx.x].start(4 * kConsumerGroups);
  }
  sync_block();
  pdl_wait_and_launch();

  const int group = uniform(warp_index() / 4);
  if (group < kProducerGroups) {
    if constexpr (kReallocate) reg_dealloc<kProducerRegisters>();
    if (producer_index() < kActiveProducers<Problem>) produce(problem, shared, kProducerGroups > 1 ? group : 0);
    if constexpr (kLoadKindsOf<Problem> & kByCpAsync)
      cp_async_commit(), cp_async_wait<0>();  // no copy outlives its thread
  } else {
    if constexpr (kReallocate) reg_alloc<ws::min(kLeft / kConsumerGroups / 8 * 8, 232)>();
    consume(problem, shared, (group - kProducerGroups) * 64);
  }
}

}  // namespace ws::gemm
