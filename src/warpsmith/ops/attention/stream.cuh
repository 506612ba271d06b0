// One warp's walk over every `stride`-th tile of a paged cache, with `kDepth` tiles always on their way.
//
// Registers are the only buffer: a tile's keys are replaced as soon as they are scored, and its values as
// soon as they are summed. Page numbers are read one round earlier still.
#pragma once

#include "softmax.cuh"

namespace ws {

// One head of one sequence.
template <class Element>
struct PagedHead {
  const Element *keys, *values;  // its rows in page 0
  const int* pages;
  int64 page_stride;
  int first, last;  // the visible positions
};

template <class Element, int kWidth, int kPageTokens, int kDepth>
class Stream {
  static_assert(kPageTokens % kTileRows == 0);

 public:
  // Starts the loads, and waits for none but those of the page table.
  WS_DEVICE Stream(PagedHead<Element> head, int index, int stride)
      : head_(head), start_((head.first / kTileRows + index) * kTileRows), stride_(stride * kTileRows) {
    int pages[kDepth];
#pragma unroll
    for (int slot = 0; slot < kDepth; ++slot) {
      pages[slot] = page_at(start_ + slot * stride_);
      next_page_[slot] = page_at(start_ + (slot + kDepth) * stride_);
    }
#pragma unroll
    for (int slot = 0; slot < kDepth; ++slot) {
      const int start = start_ + slot * stride_;
      if (start > head_.last) continue;
      keys_[slot].load(head_.keys + offset(pages[slot], start));
      values_[slot].load(head_.values + offset(pages[slot], start));
    }
  }

  // Brings the `count` tiles after those in registers as far as L2.
  WS_DEVICE void look_ahead(int count) const {
    const int start = start_ + (kDepth + lane_index()) * stride_;
    if (lane_index() >= count || start > head_.last) return;
    constexpr uint32 kBytes = kTileRows * kWidth * sizeof(Element);
    const int64 at = offset(page_at(start), start);
    prefetch(head_.keys + at, kBytes);
    prefetch(head_.values + at, kBytes);
  }

  // The rows of the last position come from `last_key` and `last_value`: the cache may not hold them yet.
  template <class Softmax>
  WS_DEVICE void drain(Softmax& softmax, const Element* last_key, const Element* last_value) {
#pragma unroll 1
    for (int start = start_; start <= head_.last;) {
#pragma unroll
      for (int slot = 0; slot < kDepth; ++slot, start += stride_) {
        if (start > head_.last) break;
        const int first = head_.first - start, last = head_.last - start;
        const int next = start + kDepth * stride_;
        const int64 next_offset = offset(next_page_[slot], next);
        next_page_[slot] = page_at(next + kDepth * stride_);

        if (last < kTileRows) keys_[slot].replace(last, last_key);
        const auto scores = softmax.score(keys_[slot], first, last);
        keys_[slot] = {};  // so that the products may take over the registers of keys that they have used
        if (next <= head_.last) keys_[slot].load(head_.keys + next_offset);

        if (first > 0 || last < kTileRows) {
          values_[slot].clear_outside(first, last);
          values_[slot].replace(last, last_value);
        }
        softmax.add(scores, values_[slot]);
        if (next <= head_.last) values_[slot].load(head_.values + next_offset);
      }
    }
  }

 private:
  WS_DEVICE int page_at(int position) const {
    return position <= head_.last ? head_.pages[uint32(position) / kPageTokens] : 0;
  }
  WS_DEVICE int64 offset(int page, uint32 position) const {
    return page * head_.page_stride + position % kPageTokens * kWidth;
  }

  PagedHead<Element> head_;
  int start_, stride_;  // in positions
  int next_page_[kDepth];
  Tile<Element, kWidth, Side::kKeys> keys_[kDepth];
  Tile<Element, kWidth, Side::kValues> values_[kDepth];
};

}  // namespace ws
