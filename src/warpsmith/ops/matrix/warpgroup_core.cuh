// The matrix core on wgmma. The first warpgroup only loads, and each of the others owns 64 rows of the tile. Two
// barriers a stage say when it is full and when it is free.
#pragma once

namespace ws::core {

constexpr int kGroups = kRows / 64;

constexpr int kAnnounced = 16;
static_assert(kAnnounced > kStages);  // the loaders are at most a tile a stage ahead

struct Shared {
  Stage stages[kStages];
  Barrier full[kStages], free[kStages];
  Tile tiles[kAnnounced];  // each is there by its first slice. One with no slices ends the work.
  int tickets[2];          // on their way from one loader to all
};

template <class Job>
constexpr int kMeansOf = Feed<Job>::Parcel::kMeans;

// If TMA does all, one thread drives it.
template <class Job>
constexpr int kActiveLoaders = kMeansOf<Job> == kByBoxes ? 1 : kLoaders;

// Blocks draw their tiles from a counter. So neighbouring tiles start together however long the earlier ones took, and
// find each other's operands in L2. Each tile draws once, and the last to do so leaves the counter at zero.
template <int kCallers>
struct OnDemand {
  static constexpr int kBarrier = 1;
  uint32* drawn;
  Shared& shared;
  int ticket = 0, last = 0, turn = 0;

  WS_DEVICE void prepare(int tiles) {
    if (threadIdx.x == 0) ticket = atomic_add(drawn, 1u), last = tiles - 1;
  }

  WS_DEVICE int after(int) {
    if (threadIdx.x == 0 && ticket == last) *drawn = 0;
    if constexpr (kCallers > 1) {
      turn ^= 1;
      if (threadIdx.x == 0) shared.tickets[turn] = ticket;
      named_barrier_sync(kBarrier, kCallers);
      ticket = shared.tickets[turn];
    }
    return gridDim.x + ticket;
  }
};

template <class Job>
WS_DEVICE auto feed_of(const Job& job, Shared& shared) {
  if constexpr (Job::kOnDemand) {
    return Feed(job, OnDemand<kActiveLoaders<Job>>{job.drawn(), shared});
  } else {
    return Feed(job);
  }
}

template <class Job>
WS_DEVICE void load_stages(const Job& job, Shared& shared) {
  Ring ring;
  uint32 count = 0;
#pragma unroll 1
  for (auto feed = feed_of(job, shared); feed.more(); ring.advance()) {
    if (feed.starts_tile() && threadIdx.x == 0) shared.tiles[count++ % kAnnounced] = feed.tile();
    const auto parcel = feed.take();
    Barrier& full = shared.full[ring.stage];
    shared.free[ring.stage].wait(ring.phase - 1);
    parcel.put(shared.stages[ring.stage].a.pieces, full);
    if constexpr (kMeansOf<Job> & kByCopies) full.expect_cp_async();
    if constexpr (kMeansOf<Job> & kByStores) fence_proxy_async();
    full.arrive();
  }
  shared.free[ring.stage].wait(ring.phase - 1);
  if (threadIdx.x == 0) shared.tiles[count % kAnnounced].slices = 0;
  shared.full[ring.stage].arrive();
}

template <bool kAcross>
WS_DEVICE auto operand(const uint128* first, int step) {
  if constexpr (kAcross) {
    return mn_major(first, sizeof(SwizzledAtom<kSlice>)).after(step * kStep * kLinePieces);
  } else {
    return k_major(first).after(step * kStep / kPieceTerms);
  }
}

template <class Job>
WS_DEVICE void multiply_stages(const Job& job, Shared& shared, int row) {
  const auto hand_back = [&](int stage) {
    if (lane_index() == 0) shared.free[stage].arrive();
  };
  Ring ring;
  for (uint32 count = 0;; ++count) {
    shared.full[ring.stage].wait(ring.phase);
    Tile tile = shared.tiles[count % kAnnounced];
    tile.slices = uniform(tile.slices), tile.rows = uniform(tile.rows);
    if (tile.slices == 0) return;
    if (kGroups > 1 && row >= tile.rows) {  // the other warpgroup then has the tensor cores to itself
      for (int slice = 0; slice < tile.slices; ++slice, ring.advance()) {
        shared.full[ring.stage].wait(ring.phase);
        sync_warp();
        hand_back(ring.stage);
      }
      continue;
    }

    float sums[kColumns / 2] = {};
    int previous = 0;
#pragma unroll 1
    for (int slice = 0; slice < tile.slices; ++slice, previous = ring.stage, ring.advance()) {
      const Stage& stage = shared.stages[ring.stage];
      shared.full[ring.stage].wait(ring.phase);
      pin(sums);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < kSlice / kStep; ++step) {
        wgmma<Element>(sums, operand<Job::kAcrossA>(stage.a.piece(row, 0), step),
                       operand<Job::kAcrossB>(stage.b.pieces, step), true);
      }
      wgmma_commit();
      wgmma_wait<1>();  // this slice stays in flight while the one before it is handed back
      if (slice) hand_back(previous);
    }
    wgmma_wait<0>();
    pin(sums);
    hand_back(previous);
    const int own = row + warp_index() % 4 * 16;
    if (own < tile.rows) finish_rows(job, tile, own, 0, sums);
  }
}

template <class Job>
WS_DEVICE void run(const Job& job) {
  // Three warpgroups start with 168 registers a thread, which is too few for 128 sums and an epilogue.
  constexpr bool kTrade = kGroups == 2 && kColumns > 128;
  constexpr int kLoaderRegisters = kMeansOf<Job> == kByBoxes ? 40 : kMeansOf<Job> & kByStores ? 120 : 88;

  Shared& shared = aligned_shared<Shared>();
  if (threadIdx.x < kStages) {
    shared.full[threadIdx.x].start(kActiveLoaders<Job>);
    shared.free[threadIdx.x].start(4 * kGroups);
  }
  sync_block();
  pdl_wait_and_launch();

  const int group = uniform(warp_index() / 4);
  if (group == 0) {
    if constexpr (kTrade) reg_dealloc<kLoaderRegisters>();
    if (threadIdx.x < kActiveLoaders<Job>) load_stages(job, shared);
    if constexpr (kMeansOf<Job> & kByCopies) cp_async_commit(), cp_async_wait<0>();  // no copy outlives its thread
  } else {
    if constexpr (kTrade) reg_alloc<(3 * 168 - kLoaderRegisters) / 2>();
    multiply_stages(job, shared, (group - 1) * 64);
  }
}

}  // namespace ws::core
