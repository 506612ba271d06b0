// `KvPipeline` for MLA's latents, with its stages in shared memory. A warp's loads into registers share a scoreboard,
// so there each tile of these wide rows would wait for the next one too. `cp_async` groups are awaited in order.
//
// Each warp copies only the columns that it uses, and reads them back once as keys and once as values.
#pragma once

#include "matrix.cuh"
#include "online_softmax.cuh"

namespace ws {

// One stage, which holds a tile. To a `Kv` it looks like a tile of keys.
template <class Keys>
struct SmemStage {
  static constexpr bool kIsKeys = true;
  uint128 vecs[Keys::kSegments][kTileKeys][kLineChunks];

  WS_DEVICE static int row(int step) { return Keys::row(step); }
  WS_DEVICE static int column(int segment) { return Keys::column(segment); }

  WS_DEVICE void gather(auto locate) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const auto* lane_start = locate(step);
#pragma unroll
      for (int segment = 0; segment < Keys::kSegments; ++segment) {
        cp_async_streaming(place<Keys>(step, segment), lane_start + segment * kSegmentColumns,
                           Keys::holds(column(segment)));
      }
    }
  }

  template <class Tile>
  WS_DEVICE Tile read() {
    Tile tile;
#pragma unroll
    for (int i = 0; i < kSteps * Keys::kSegments; ++i) {
      const uint128 words = load_shared(place<Tile>(i % kSteps, i / kSteps));
      tile.vec[i % kSteps][i / kSteps] = {{words.word[0], words.word[1], words.word[2], words.word[3]}};
    }
    return tile;
  }

 private:
  // The swizzle. Eight lanes read one row as keys, or two vectors of four rows as values, and neither has bank
  // conflicts.
  template <class Tile>
  WS_DEVICE uint128* place(int step, int segment) {
    const uint32 row = Tile::row(step), vec = uint32(Tile::column(0)) / kVec % kLineChunks;
    return &vecs[segment][row][vec ^ row % kStepRows * 2];
  }
};

// It needs a block whose warps all share each row, and uses the dynamic shared memory until `drain` returns.
template <class Kv, class Keys, class Values, int kStages>
class SmemKvPipeline {
 public:
  WS_DEVICE SmemKvPipeline(Kv kv, int index, int stride)
      : kv_(kv), start_((kv.first / kTileKeys + index) * kTileKeys), stride_(stride * kTileKeys) {
    int pages[kStages];
#pragma unroll
    for (int s = 0; s < kStages; ++s) pages[s] = kv_.page_at(start_ + s * stride_);
#pragma unroll
    for (int s = 0; s < kStages; ++s) fill(s, pages[s], start_ + s * stride_);
  }

  template <class Softmax>
  WS_DEVICE void drain(Softmax& softmax) {
    int page = kv_.page_at(start_ + kStages * stride_);
#pragma unroll 1
    for (int start = start_, s = 0; start <= kv_.last; start += stride_, s = (s + 1) % kStages) {
      cp_async_wait<kStages - 1>();
      sync_warp();
      const Keys keys = stage(s).template read<Keys>();
      const Values values = stage(s).template read<Values>();
      sync_warp();
      fill(s, page, start + kStages * stride_);
      page = kv_.page_at(start + (kStages + 1) * stride_);
      softmax.add(softmax.score(keys, kv_.first - start, kv_.last - start), values);
    }
    sync_block();
  }

 private:
  Kv kv_;
  int start_, stride_;  // in positions

  WS_DEVICE static SmemStage<Keys>& stage(int s) {
    return static_cast<SmemStage<Keys>*>(dynamic_shared())[warp_index() * kStages + s];
  }

  WS_DEVICE void fill(int s, int page, int start) const {
    if (start <= kv_.last) kv_.load(stage(s), kv_.place(page, start));
    cp_async_commit();
  }
};

}  // namespace ws
