// Sixteen rows of the cache in a warp's registers, loaded straight into the places where `mma` wants them.
//
// Every load instruction takes a line of 64 values from each of four rows. Keys and values differ only in which lane
// gets which eight of them; softmax.cuh says why. Rows too wide for one warp are shared out, in whole lines, among
// a team that is the whole block.
#pragma once

#include "e4m3.cuh"

namespace ws {

constexpr int kTileRows = 16;  // the depth of one `mma`
constexpr int kStepRows = 4;   // the rows under one load instruction
constexpr int kSteps = kTileRows / kStepRows;
constexpr int kPieceValues = 8;
constexpr int kLineValues = 64;

// A lane's part of a line, as it is stored.
template <class Stored>
struct alignas(kPieceValues * sizeof(Stored)) Piece {
  static constexpr int kWords = kPieceValues * sizeof(Stored) / sizeof(uint32);
  uint32 word[kWords];

  WS_DEVICE static Piece load(const Stored* address) { return *reinterpret_cast<const Piece*>(address); }

  WS_DEVICE static Piece stream(const Stored* address) {
    if constexpr (sizeof(Piece) == sizeof(uint128)) {
      const uint128 words = load_streaming(reinterpret_cast<const uint128*>(address));
      return {{words.word[0], words.word[1], words.word[2], words.word[3]}};
    } else {
      return load(address);
    }
  }

  // Two neighbours as 16-bit floats, which hold every FP8 value exactly.
  template <class Element>
  WS_DEVICE uint32 pair(int index) const {
    if constexpr (kSame<Stored, Element>) {
      return word[index];
    } else {
      const auto [low, high] = unpack_e4m3(word[index / 2] >> index % 2 * 16);
      return pack<Element>(low, high);
    }
  }
};

enum class Side { kKeys, kValues };

// A row is padded with zeros to whole lines.
template <class Stored, int kWidth, Side kSide, int kTeamWarps>
struct Tile {
  static constexpr int kTeam = kTeamWarps;
  static constexpr int kLines = ceil_div(kWidth, kTeam* kLineValues);  // this warp's
  static constexpr bool kKeys = kSide == Side::kKeys;
  Piece<Stored> piece[kSteps][kLines];

  WS_DEVICE static int first_line() { return kTeam == 1 ? 0 : warp_index() * kLines; }
  WS_DEVICE static bool holds(int column) { return kTeam * kLines * kLineValues == kWidth || column < kWidth; }

  WS_DEVICE static int row(int step) { return step * kStepRows + (kKeys ? lane_index() / 8 : lane_index() % 4); }
  WS_DEVICE static int column(int line) {
    return (first_line() + line) * kLineValues + (kKeys ? lane_index() % 8 : lane_index() / 4) * kPieceValues;
  }

  WS_DEVICE void load(const Stored* rows) {
    const Stored* mine = rows + row(0) * kWidth + column(0);
    gather([&](int step) { return mine + step * kStepRows * kWidth; });
  }

  // For rows that lie anywhere: `locate(step)` is the address of `column(0)` in `row(step)`.
  template <class Locate>
  WS_DEVICE void gather(Locate locate) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const Stored* mine = locate(step);
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        piece[step][line] = holds(column(line)) ? Piece<Stored>::stream(mine + line * kLineValues) : Piece<Stored>{};
      }
    }
  }

  // These keys laid out as values, so that a cache whose rows are both is read only once.
  WS_DEVICE auto as_values() const {
    Tile<Stored, kWidth, Side::kValues, kTeam> values;
    each([&](int step, int line) {
#pragma unroll
      for (int i = 0; i < Piece<Stored>::kWords; ++i) {
        values.piece[step][line].word[i] = shuffle(piece[step][line].word[i], lane_index() % 4 * 8 + lane_index() / 4);
      }
    });
    return values;
  }

  WS_DEVICE void replace(int which, const Stored* source) {
    each([&](int step, int line) {
      if (row(step) != which || !holds(column(line))) return;
      piece[step][line] = Piece<Stored>::load(source + column(line));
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
