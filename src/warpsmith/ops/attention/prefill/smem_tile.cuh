// Tiles of Q, K and V in shared memory, and the `cp_async` loads that fill them.
#pragma once

#include "matrix.cuh"
#include "work_tile.cuh"

namespace ws {

// The k extent of one MMA, which is 32 bytes in every type.
template <class Element>
constexpr int kMmaK = 2 * sizeof(uint128) / sizeof(Element);

// A tile is a list of swizzled atoms, each with the next 128 bytes of every row. The last is padded with zeros.
template <class TileElement, int kRowCount, int kWidth>
struct SmemTile {
  using Element = TileElement;
  static constexpr int kRows = kRowCount;
  static constexpr int kVec = sizeof(uint128) / sizeof(Element);
  static constexpr int kChunks = kWidth / kVec;
  static constexpr int kAtoms = ceil_div(kChunks, kLineChunks);
  SwizzledAtom<kRows> atoms[kAtoms];

  // The 16-byte chunk that lies `rows` and `chunks` from a corner which all lanes share. The corner's row is a multiple
  // of 8, and its chunk has no bit in common with `chunks`, which is under 8. The corners of an unrolled loop then
  // become immediate offsets from a few registers.
  WS_DEVICE uint128* chunk(int corner_row, uint32 corner_chunk, uint32 rows = 0, uint32 chunks = 0) {
    const uint32 offset = rows * kLineBytes + (chunks ^ rows % 8) * uint32{sizeof(uint128)};
    char* corner = reinterpret_cast<char*>(atoms[corner_chunk / kLineChunks].chunk(corner_row, 0));
    return reinterpret_cast<uint128*>(corner + (offset ^ corner_chunk % kLineChunks * uint32{sizeof(uint128)}));
  }
};

using Queries = SmemTile<Query, kBlockM, kHeadDim>;

// Fills tiles with `kThreads` threads, eight to a row. A thread locates `kAtOnce` of its rows before it copies them,
// which overlaps the reads of the page table and costs registers.
template <int kThreads, int kAtOnce>
struct TileCopier {
  static constexpr int kStride = kThreads / kLineChunks;
  const AttentionParams& params;
  const WorkTile& work;

  WS_DEVICE void load_queries(Queries& smem) const {
    start(smem, {0, work.rows}, [&](int row) { return work.row_in(params.q, row); });
  }

  // Slots that hold no valid key arrive as zeros, since a probability of zero would not hide a NaN.
  template <class Tile>
  WS_DEVICE void load_kv(Tile& smem, const View<const KvElement>& view, int first_key, int first_column) const {
    start(smem, {work.valid.start - first_key, work.valid.stop - first_key}, [&](int row) {
      const WorkTile::Slot slot = work.slot(params, first_key + row);
      return view.at(slot.batch, work.kv_head, slot.row) + first_column;
    });
  }

  // Converts an FP8 tile to 16 bits, which is exact. Each thread reads only the chunks that it copied.
  template <class Narrow, class Wide>
  WS_DEVICE static void widen(Narrow& from, Wide& to) {
#pragma unroll kAtOnce
    for (int i = 0; i < Narrow::kRows / kStride; ++i) {
#pragma unroll
      for (int atom = 0; atom < Narrow::kAtoms; ++atom) {
        const uint32 chunk = atom * kLineChunks + thread_chunk();
        if (2 * chunk >= Wide::kAtoms * kLineChunks) continue;
        const uint128 narrow = *from.chunk(i * kStride, atom * kLineChunks, thread_row(), thread_chunk());
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          uint128 wide;
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            const Pair pair = unpack_e4m3(narrow.word[2 * half + j / 2] >> j % 2 * 16);
            wide.word[j] = pack<typename Wide::Element>(pair.low, pair.high);
          }
          *to.chunk(i * kStride, 2 * chunk + half, thread_row()) = wide;
        }
      }
    }
  }

 private:
  WS_DEVICE static uint32 thread_row() { return threadIdx.x % kThreads / kLineChunks; }
  WS_DEVICE static uint32 thread_chunk() { return threadIdx.x % kLineChunks; }

  // Only the `valid` rows are located and read. The rest are filled with zeros.
  template <class Tile, class Locate>
  WS_DEVICE static void start(Tile& smem, Range valid, Locate locate) {
    constexpr int kBatch = ws::min(kAtOnce, Tile::kRows / kStride);
    static_assert(Tile::kRows % (kStride * kBatch) == 0);
#pragma unroll 1
    for (int first = 0; first < Tile::kRows; first += kBatch * kStride) {
      const uint128* sources[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = clamped(first + i * kStride + thread_row(), valid.start, valid.stop - 1);
        sources[i] = reinterpret_cast<const uint128*>(locate(row)) + thread_chunk();
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = first + i * kStride;
#pragma unroll
        for (int chunk = 0; chunk < Tile::kChunks; chunk += kLineChunks) {
          cp_async(smem.chunk(row, chunk, thread_row(), thread_chunk()), sources[i] + chunk,
                   valid.contains(row + thread_row()) && chunk + thread_chunk() < Tile::kChunks);
        }
      }
    }
  }
};

}  // namespace ws
