// Sixteen rows of the cache in a warp's registers, loaded straight into the places where `mma` wants them.
//
// Every load instruction takes one whole 128-byte line from each of four rows. Keys and values differ only
// in which lane gets which 16 bytes; softmax.cuh says why.
#pragma once

#include "device.cuh"

namespace ws {

constexpr int kTileRows = 16;  // the depth of one `mma`
constexpr int kStepRows = 4;   // the rows under one load instruction
constexpr int kSteps = kTileRows / kStepRows;
constexpr int kPieceValues = 8;  // a lane's 16 bytes
constexpr int kLineValues = 64;

enum class Side { kKeys, kValues };

// A row is padded with zeros to whole lines.
template <class Element, int kWidth, Side kSide>
struct Tile {
  static constexpr int kLines = ceil_div(kWidth, kLineValues);
  Words piece[kSteps][kLines];

  WS_DEVICE static int row(int step) {
    return step * kStepRows + (kSide == Side::kKeys ? lane_index() / 8 : lane_index() % 4);
  }
  WS_DEVICE static int column(int line) {
    return line * kLineValues + (kSide == Side::kKeys ? lane_index() % 8 : lane_index() / 4) * kPieceValues;
  }

  WS_DEVICE void load(const Element* rows) {
    const Element* mine = rows + row(0) * kWidth + column(0);
    each([&](int step, int line) {
      const auto* address = reinterpret_cast<const Words*>(mine + step * kStepRows * kWidth + line * kLineValues);
      piece[step][line] = column(line) < kWidth ? load_once(address) : Words{};
    });
  }

  WS_DEVICE void replace(int which, const Element* source) {
    each([&](int step, int line) {
      if (row(step) != which || column(line) >= kWidth) return;
      piece[step][line] = *reinterpret_cast<const Words*>(source + column(line));
    });
  }

  WS_DEVICE void clear_outside(int first, int last) {
    each([&](int step, int line) {
      if (row(step) < first || row(step) > last) piece[step][line] = {};
    });
  }

 private:
  template <class Visit>
  WS_DEVICE static void each(Visit visit) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int line = 0; line < kLines; ++line) visit(step, line);
    }
  }
};

}  // namespace ws
