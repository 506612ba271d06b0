// Rows of queries, keys or values in shared memory, and the copies that fill them.
#pragma once

#include "matrix.cuh"
#include "work.cuh"

namespace ws {

// A product takes 32 bytes of terms at a time.
template <class Element>
constexpr int kStepTerms = 2 * sizeof(uint128) / sizeof(Element);

// Each panel has the next 128 bytes of every row. The last is filled up with zeros.
template <class Stored, int kLineCount, int kWidth>
struct Slab {
  using Element = Stored;
  static constexpr int kLines = kLineCount;
  static constexpr int kPieceValues = sizeof(uint128) / sizeof(Element);
  static constexpr int kPieces = kWidth / kPieceValues;
  static constexpr int kPanels = ceil_div(kPieces, kLinePieces);
  SwizzledAtom<kLines> panels[kPanels];

  // A lane's piece, so many lines and pieces from a corner that all lanes share. The corner's line is a multiple of 8,
  // and its piece has no bit in common with `pieces`, which is under 8. Then the corners of an unrolled loop become
  // immediate offsets from a few registers.
  WS_DEVICE uint128* piece(int corner_line, uint32 corner_piece, uint32 lines = 0, uint32 pieces = 0) {
    const uint32 own = lines * kLineBytes + (pieces ^ lines % 8) * uint32{sizeof(uint128)};
    char* corner = reinterpret_cast<char*>(panels[corner_piece / kLinePieces].piece(corner_line, 0));
    return reinterpret_cast<uint128*>(corner + (own ^ corner_piece % kLinePieces * uint32{sizeof(uint128)}));
  }
};

using Queries = Slab<Query, kRows, kKeyWidth>;

// `kThreads` threads that fill slabs together, eight to a line. A thread looks up `kAtOnce` of its rows before it
// copies them, which overlaps the reads of the page table and costs registers.
template <int kThreads, int kAtOnce>
struct Copier {
  static constexpr int kStride = kThreads / kLinePieces;
  const Call& call;
  const Work& work;

  WS_DEVICE void start_queries(Queries& slab) const {
    start(slab, {0, work.rows}, [&](int row) { return work.row_in(call.q, row); });
  }

  // A weight of zero would not hide a NaN, so slots that hold no key arrive as zeros.
  template <class Tile>
  WS_DEVICE void start_tile(Tile& slab, const View<const Cache>& view, int first_key, int first_column) const {
    start(slab, {work.present.start - first_key, work.present.stop - first_key}, [&](int line) {
      const Work::Place place = work.place(call, first_key + line);
      return view.at(place.batch, work.cache_head, place.row) + first_column;
    });
  }

  // From FP8 to 16 bits, exactly. Each thread reads the pieces that it copies.
  template <class Narrow, class Wide>
  WS_DEVICE static void widen(Narrow& from, Wide& to) {
#pragma unroll kAtOnce
    for (int i = 0; i < Narrow::kLines / kStride; ++i) {
#pragma unroll
      for (int panel = 0; panel < Narrow::kPanels; ++panel) {
        const uint32 piece = panel * kLinePieces + own_piece();
        if (2 * piece >= Wide::kPanels * kLinePieces) continue;
        const uint128 narrow = *from.piece(i * kStride, panel * kLinePieces, own_line(), own_piece());
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          uint128 wide;
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            const Pair pair = unpack_e4m3(narrow.word[2 * half + j / 2] >> j % 2 * 16);
            wide.word[j] = pack<typename Wide::Element>(pair.low, pair.high);
          }
          *to.piece(i * kStride, 2 * piece + half, own_line()) = wide;
        }
      }
    }
  }

 private:
  WS_DEVICE static uint32 own_line() { return threadIdx.x % kThreads / kLinePieces; }
  WS_DEVICE static uint32 own_piece() { return threadIdx.x % kLinePieces; }

  // Only `present` lines are located and read. The rest are zeros.
  template <class Rows, class Locate>
  WS_DEVICE static void start(Rows& slab, Range present, Locate locate) {
    constexpr int kBatch = ws::min(kAtOnce, Rows::kLines / kStride);
    static_assert(Rows::kLines % (kStride * kBatch) == 0);
#pragma unroll 1
    for (int first = 0; first < Rows::kLines; first += kBatch * kStride) {
      const uint128* rows[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int line = clamped(first + i * kStride + own_line(), present.start, present.stop - 1);
        rows[i] = reinterpret_cast<const uint128*>(locate(line)) + own_piece();
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int line = first + i * kStride;
#pragma unroll
        for (int piece = 0; piece < Rows::kPieces; piece += kLinePieces) {
          cp_async(slab.piece(line, piece, own_line(), own_piece()), rows[i] + piece,
                   present.holds(line + own_line()) && piece + own_piece() < Rows::kPieces);
        }
      }
    }
  }
};

}  // namespace ws
