// `Stream` for latents, with shared memory as the buffer. A warp's loads into registers count as done all together, so
// there each tile of these wide rows would wait for the next one too. Asynchronous copies are awaited in order.
//
// Each warp copies only the columns that it uses, and reads them back once as keys and once as values.
#pragma once

#include "matrix.cuh"
#include "softmax.cuh"

namespace ws {

// One tile. To a `Head` it looks like the keys.
template <class Keys>
struct Shelf {
  static constexpr bool kKeys = true;
  uint128 pieces[Keys::kLines][kTileRows][kLinePieces];

  WS_DEVICE static int row(int step) { return Keys::row(step); }
  WS_DEVICE static int column(int line) { return Keys::column(line); }

  WS_DEVICE void gather(auto locate) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const auto* mine = locate(step);
#pragma unroll
      for (int line = 0; line < Keys::kLines; ++line) {
        cp_async_streaming(place<Keys>(step, line), mine + line * kLineValues, Keys::holds(column(line)));
      }
    }
  }

  template <class Tile>
  WS_DEVICE Tile read() {
    Tile tile;
#pragma unroll
    for (int i = 0; i < kSteps * Keys::kLines; ++i) {
      const uint128 words = load_shared(place<Tile>(i % kSteps, i / kSteps));
      tile.piece[i % kSteps][i / kSteps] = {{words.word[0], words.word[1], words.word[2], words.word[3]}};
    }
    return tile;
  }

 private:
  // Eight lanes take one line as keys, and two pieces of four lines as values. Neither meets in the banks.
  template <class Tile>
  WS_DEVICE uint128* place(int step, int line) {
    const uint32 row = Tile::row(step), piece = uint32(Tile::column(0)) / kPieceValues % kLinePieces;
    return &pieces[line][row][piece ^ row % kStepRows * 2];
  }
};

// For a block that is one team. It has the launch's shared memory until `drain` returns.
template <class Head, class Keys, class Values, int kShelves>
class ShelvedStream {
 public:
  WS_DEVICE ShelvedStream(Head head, int index, int stride)
      : head_(head), start_((head.first / kTileRows + index) * kTileRows), stride_(stride * kTileRows) {
    int pages[kShelves];
#pragma unroll
    for (int slot = 0; slot < kShelves; ++slot) pages[slot] = head_.page_at(start_ + slot * stride_);
#pragma unroll
    for (int slot = 0; slot < kShelves; ++slot) fill(slot, pages[slot], start_ + slot * stride_);
  }

  template <class Softmax>
  WS_DEVICE void drain(Softmax& softmax) {
    int page = head_.page_at(start_ + kShelves * stride_);
#pragma unroll 1
    for (int start = start_, slot = 0; start <= head_.last; start += stride_, slot = (slot + 1) % kShelves) {
      cp_async_wait<kShelves - 1>();
      sync_warp();
      const Keys keys = shelf(slot).template read<Keys>();
      const Values values = shelf(slot).template read<Values>();
      sync_warp();
      fill(slot, page, start + kShelves * stride_);
      page = head_.page_at(start + (kShelves + 1) * stride_);
      softmax.add(softmax.score(keys, head_.first - start, head_.last - start), values);
    }
    sync_block();
  }

 private:
  Head head_;
  int start_, stride_;  // in positions

  WS_DEVICE static Shelf<Keys>& shelf(int slot) {
    return static_cast<Shelf<Keys>*>(dynamic_shared())[warp_index() * kShelves + slot];
  }

  WS_DEVICE void fill(int slot, int page, int start) const {
    if (start <= head_.last) head_.load(shelf(slot), head_.place(page, start));
    cp_async_commit();
  }
};

}  // namespace ws
