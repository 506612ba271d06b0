// One warp's walk over every `stride`-th tile of a cache, with `kDepth` tiles always on their way.
//
// Registers are the only buffer: a tile's keys are replaced as soon as they are scored, and its values as
// soon as they are summed. Page numbers are read one round earlier still.
#pragma once

#include "softmax.cuh"

namespace ws {

// `Head` is one head of one sequence in the cache:
//
//   first, last                 the visible positions
//   page_at(start)              starts to look up the tile that begins there
//   place(page, start)          where that tile lies
//   load(tile, place)           starts to load its keys or its values
//   mend(tile, first, last)     puts right what memory cannot give a tile in which those rows are visible
//
// If kLatent, it has only keys, and their leading columns are the values.
template <class Head, class Keys, class Values, int kDepth, bool kLatent>
class Stream {
 public:
  // Starts the loads, and waits for none but those of the page table.
  WS_DEVICE Stream(Head head, int index, int stride)
      : head_(head), start_((head.first / kTileRows + index) * kTileRows), stride_(stride * kTileRows) {
    int pages[kDepth];
#pragma unroll
    for (int slot = 0; slot < kDepth; ++slot) {
      pages[slot] = head_.page_at(start_ + slot * stride_);
      next_page_[slot] = head_.page_at(start_ + (slot + kDepth) * stride_);
    }
#pragma unroll
    for (int slot = 0; slot < kDepth; ++slot) {
      const int start = start_ + slot * stride_;
      if (start > head_.last) continue;
      head_.load(keys_[slot], head_.place(pages[slot], start));
      if constexpr (!kLatent) head_.load(values_[slot], head_.place(pages[slot], start));
    }
  }

  // Brings the `count` tiles after those in registers as far as L2.
  WS_DEVICE void look_ahead(int count) const {
    const int start = start_ + (kDepth + lane_index()) * stride_;
    if (lane_index() >= count || start > head_.last) return;
    head_.prefetch_l2(head_.place(head_.page_at(start), start));
  }

  template <class Softmax>
  WS_DEVICE void drain(Softmax& softmax) {
#pragma unroll 1
    for (int start = start_; start <= head_.last;) {
#pragma unroll
      for (int slot = 0; slot < kDepth; ++slot, start += stride_) {
        if (start > head_.last) break;
        const int first = head_.first - start, last = head_.last - start;
        const int next = start + kDepth * stride_;
        const auto next_place = head_.place(next_page_[slot], next);
        next_page_[slot] = head_.page_at(next + kDepth * stride_);

        head_.mend(keys_[slot], first, last);
        const auto scores = softmax.score(keys_[slot], first, last);
        if constexpr (kLatent) {
          softmax.add(scores, keys_[slot].as_values());
          if (next <= head_.last) head_.load(keys_[slot], next_place);
        } else {
          keys_[slot] = {};  // so that the products may take over the registers of keys that they have used
          if (next <= head_.last) head_.load(keys_[slot], next_place);

          head_.mend(values_[slot], first, last);
          softmax.add(scores, values_[slot]);
          if (next <= head_.last) head_.load(values_[slot], next_place);
        }
      }
    }
  }

 private:
  Head head_;
  int start_, stride_;  // in positions
  int next_page_[kDepth];
  Keys keys_[kDepth];
  Values values_[kDepth];
};

}  // namespace ws
