// The ways in which a stack of matrices gets into panels. Each source has
//
//   fetch<kLines, kPanels>(region)   starts the loads that go through registers, and returns a parcel, whose
//   put(panels, full)                fills kPanels panels of kLines, one for each 64 columns
//
// A parcel is put one slice after it is fetched, which hides those loads. All that is outside the matrix is zeros.
#pragma once

#include "formats/readers.cuh"
#include "ops/matrix/tile.cuh"

namespace ws::core {

struct Region {
  int expert, first_line, end_line, first_column;
};

// What a barrier must wait for, as bits.
enum Means { kByBoxes = 1, kByCopies = 2, kByStores = 4 };

// Rows of aligned 16-bit values, by asynchronous copies. With kSlots it gathers: line i is row pairs[i] / kSlots.
template <int kWidth, int kSlots = 0>
struct CpAsyncLoader {
  Matrix matrix;
  const int* pairs;

  static constexpr int kPassLines = kLoaders / kLinePieces;

  template <int kLines, int kPanels>
  struct Parcel {
    static constexpr int kMeans = kByCopies, kPieces = kPanels * kLines * kLinePieces;
    static_assert(kLines % kPassLines == 0);
    const Element* first;
    int64 row_stride;
    int column, rows[kLines / kPassLines];  // negative past the end

    WS_DEVICE void put(uint128* panels, auto&) const {
#pragma unroll
      for (int pass = 0; pass < kLines / kPassLines; ++pass) {
        const Element* row = first + uint32(ws::max(rows[pass], 0)) / ws::max(kSlots, 1) * row_stride;
        const int line = pass * kPassLines + threadIdx.x / kLinePieces;
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          const int own = column + panel * kSlice;
          const bool inside = own < kWidth;
          cp_async(reinterpret_cast<SwizzledAtom<kLines>*>(panels)[panel].piece(line, threadIdx.x % kLinePieces),
                   row + (inside ? own : 0), inside && rows[pass] >= 0);
        }
      }
    }
  };

  template <int kLines, int kPanels>
  WS_DEVICE Parcel<kLines, kPanels> fetch(Region region) const {
    Parcel<kLines, kPanels> parcel;
    parcel.first = static_cast<const Element*>(matrix.codes) + region.expert * matrix.expert_stride;
    parcel.row_stride = matrix.row_stride;
    parcel.column = region.first_column + threadIdx.x % kLinePieces * kPieceTerms;
#pragma unroll
    for (int pass = 0; pass < kLines / kPassLines; ++pass) {
      const int line = region.first_line + pass * kPassLines + threadIdx.x / kLinePieces;
      parcel.rows[pass] = line >= region.end_line ? -1 : kSlots ? pairs[line] : line;
    }
    return parcel;
  }
};

// Weights in any format, which each loader decodes a run at a time.
template <class Reader, int kWidth>
struct DequantLoader {
  Matrix matrix;

  static constexpr int kLineRuns = kSlice / Reader::kRun, kRunPieces = Reader::kRun / kPieceTerms;
  static_assert(kLineRuns * Reader::kRun == kSlice);

  template <int kLines, int kPanels>
  struct Parcel {
    static constexpr int kMeans = kByStores, kPieces = kPanels * kLines * kLinePieces;
    static constexpr int kRuns = kPanels * kLines * kLineRuns, kPasses = ceil_div(kRuns, kLoaders);
    Reader runs[kPasses];

    // Calls `use(pass, panel, line, run in that line)` for this loader's share.
    WS_DEVICE static void each(auto use) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const uint32 run = pass * kLoaders + threadIdx.x;
        if (kRuns % kLoaders && run >= kRuns) break;
        use(pass, kPanels > 1 ? run / kLineRuns / kLines : 0, run / kLineRuns % kLines, run % kLineRuns);
      }
    }

    WS_DEVICE void put(uint128* panels, auto&) const {
      each([&](int pass, int panel, int line, int run) {
        const auto values = runs[pass].template elements<Element>();
#pragma unroll
        for (int i = 0; i < kRunPieces; ++i) {
          store_shared(reinterpret_cast<SwizzledAtom<kLines>*>(panels)[panel].piece(line, run * kRunPieces + i),
                       values.piece[i]);
        }
      });
    }
  };

  template <int kLines, int kPanels>
  WS_DEVICE Parcel<kLines, kPanels> fetch(Region region) const {
    Parcel<kLines, kPanels> parcel = {};
    parcel.each([&](int pass, int panel, int line, int run) {
      line += region.first_line, run += uint32(region.first_column) / Reader::kRun + panel * kLineRuns;
      if (line < region.end_line && run < kWidth / Reader::kRun) {
        parcel.runs[pass] = Reader::load(matrix, region.expert, line, run);
      }
    });
    return parcel;
  }
};

#if HOPPER
// Rows of aligned 16-bit values, by TMA. It ignores `end_line`: lines are zeros only past the matrix's own end.
template <int kRank>
struct TmaLoader {
  TensorMap map;

  template <int kLines, int kPanels>
  struct Parcel {
    static constexpr int kMeans = kByBoxes, kPieces = kPanels * kLines * kLinePieces;
    const TensorMap* map;
    Region region;

    WS_DEVICE void put(uint128* panels, Barrier& full) const {
      if (threadIdx.x) return;
      full.expect(kPieces * sizeof(uint128));
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        uint128* own = panels + panel * kLines * kLinePieces;
        const int column = region.first_column + panel * kSlice;
        if constexpr (kRank == 2) tma_load(own, *map, {region.first_line, column}, full);
        if constexpr (kRank == 3) tma_load(own, *map, {region.expert, region.first_line, column}, full);
      }
    }
  };

  template <int kLines, int kPanels>
  WS_DEVICE Parcel<kLines, kPanels> fetch(Region region) const {
    return {&map, region};
  }
};
#endif

// Two parcels, the second right after the first in shared memory.
template <class First, class Second>
struct Both {
  static constexpr int kMeans = First::kMeans | Second::kMeans, kPieces = First::kPieces + Second::kPieces;
  First first;
  Second second;

  WS_DEVICE void put(uint128* panels, auto& full) const {
    first.put(panels, full);
    second.put(panels + First::kPieces, full);
  }
};

template <class First, class Second>
WS_DEVICE Both<First, Second> both(const First& first, const Second& second) {
  return {first, second};
}

// A slice of kCount rows of a, or columns of b, that are the source's rows from `first` on.
template <int kCount>
WS_DEVICE auto along(const auto& source, int expert, int first, int end, int slice) {
  return source.template fetch<kCount, 1>({expert, first, end, slice * kSlice});
}

// The same where they are the source's columns from `first` on, and the terms are its rows.
template <int kCount>
WS_DEVICE auto across(const auto& source, int expert, int first, int first_term, int end_term) {
  return source.template fetch<kSlice, kCount / kSlice>({expert, first_term, end_term, first});
}

}  // namespace ws::core
