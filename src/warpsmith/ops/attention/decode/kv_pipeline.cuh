// One warp's software pipeline over every `stride`-th KV tile, with `kDepth` tiles always in flight.
//
// Registers are the only buffer: a tile's keys are replaced as soon as they are scored, and its values as soon as they
// are summed. Page numbers are read one round earlier still.
#pragma once

#include "online_softmax.cuh"

namespace ws {

// `Kv` is one KV head of one sequence in the cache:
//
//   first, last                      the visible positions
//   page_at(start)                   starts to look up the page of the tile that begins there
//   place(page, start)               where that tile lies
//   load(tile, place)                starts to load its keys or its values
//   patch_tail(tile, first, last)    corrects a loaded tile, in which only those rows are visible
//
// If kLatent, the cache has only keys, and their leading columns are the values.
template <class Kv, class Keys, class Values, int kDepth, bool kLatent>
class KvPipeline {
 public:
  // Starts the loads, and waits for none but those of the page table.
  WS_DEVICE KvPipeline(Kv kv, int index, int stride)
      : kv_(kv), start_((kv.first / kTileKeys + index) * kTileKeys), stride_(stride * kTileKeys) {
    int pages[kDepth];
#pragma unroll
    for (int s = 0; s < kDepth; ++s) {
      pages[s] = kv_.page_at(start_ + s * stride_);
      next_page_[s] = kv_.page_at(start_ + (s + kDepth) * stride_);
    }
#pragma unroll
    for (int s = 0; s < kDepth; ++s) {
      const int start = start_ + s * stride_;
      if (start > kv_.last) continue;
      kv_.load(keys_[s], kv_.place(pages[s], start));
      if constexpr (!kLatent) kv_.load(values_[s], kv_.place(pages[s], start));
    }
  }

  // Prefetches into L2 the `count` tiles after those in registers.
  WS_DEVICE void prefetch_l2(int count) const {
    const int start = start_ + (kDepth + lane_index()) * stride_;
    if (lane_index() >= count || start > kv_.last) return;
    kv_.prefetch_l2(kv_.place(kv_.page_at(start), start));
  }

  template <class Softmax>
  WS_DEVICE void drain(Softmax& softmax) {
#pragma unroll 1
    for (int start = start_; start <= kv_.last;) {
#pragma unroll
      for (int s = 0; s < kDepth; ++s, start += stride_) {
        if (start > kv_.last) break;
        const int first = kv_.first - start, last = kv_.last - start;
        const int next = start + kDepth * stride_;
        const auto next_place = kv_.place(next_page_[s], next);
        next_page_[s] = kv_.page_at(next + kDepth * stride_);

        kv_.patch_tail(keys_[s], first, last);
        const auto scores = softmax.score(keys_[s], first, last);
        if constexpr (kLatent) {
          softmax.add(scores, keys_[s].as_values());
          if (next <= kv_.last) kv_.load(keys_[s], next_place);
        } else {
          keys_[s] = {};  // so that the MMAs may take over the registers of keys that they have used
          if (next <= kv_.last) kv_.load(keys_[s], next_place);

          kv_.patch_tail(values_[s], first, last);
          softmax.add(scores, values_[s]);
          if (next <= kv_.last) kv_.load(values_[s], next_place);
        }
      }
    }
  }

 private:
  Kv kv_;
  int start_, stride_;  // in positions
  int next_page_[kDepth];
  Keys keys_[kDepth];
  Values values_[kDepth];
};

}  // namespace ws
