// The loaders, which bring a tile of a GEMM's operand from global memory into swizzled shared memory. Each has:
//
//   fetch<kLines, kAtoms>(region)   starts the loads that go through registers, and returns a `LoadFragment`, whose
//   store(atoms, full)              fills kAtoms swizzle atoms of kLines 128-byte lines, one atom for each 64 columns
//
// A fragment is stored one K tile after it is fetched, which hides those loads. All outside the matrix reads as zero.
#pragma once

#include "formats/readers.cuh"
#include "ops/gemm/gemm_config.cuh"

namespace ws::gemm {

struct Region {
  int expert, first_line, end_line, first_column;
};

// How a stage is filled, and so what its barrier must wait for. These are bits.
enum LoadKind { kByTma = 1, kByCpAsync = 2, kByStores = 4 };

// Loads aligned 16-bit rows by cp.async. With kTopK it gathers: line i is row assignments[i] / kTopK.
template <int kWidth, int kTopK = 0>
struct CpAsyncLoader {
  Matrix matrix;
  const int* assignments;

  static constexpr int kPassLines = kProducers / kLineChunks;

  template <int kLines, int kAtoms>
  struct LoadFragment {
    static constexpr int kLoadKinds = kByCpAsync, kChunks = kAtoms * kLines * kLineChunks;
    static_assert(kLines % kPassLines == 0);
    const Element* first;
    int64 row_stride;
    int column, rows[kLines / kPassLines];  // negative past the end

    WS_DEVICE void store(uint128* atoms, auto&) const {
#pragma unroll
      for (int pass = 0; pass < kLines / kPassLines; ++pass) {
        const Element* row = first + uint32(ws::max(rows[pass], 0)) / ws::max(kTopK, 1) * row_stride;
        const int line = pass * kPassLines + producer_index() / kLineChunks;
#pragma unroll
        for (int atom = 0; atom < kAtoms; ++atom) {
          const int start = column + atom * kBlockK;
          const bool inside = start < kWidth;
          cp_async(reinterpret_cast<SwizzledAtom<kLines>*>(atoms)[atom].chunk(line, producer_index() % kLineChunks),
                   row + (inside ? start : 0), inside && rows[pass] >= 0);
        }
      }
    }
  };

  template <int kLines, int kAtoms>
  WS_DEVICE LoadFragment<kLines, kAtoms> fetch(Region region) const {
    LoadFragment<kLines, kAtoms> fragment;
    fragment.first = static_cast<const Element*>(matrix.codes) + region.expert * matrix.expert_stride;
    fragment.row_stride = matrix.row_stride;
    fragment.column = region.first_column + producer_index() % kLineChunks * kChunkElements;
#pragma unroll
    for (int pass = 0; pass < kLines / kPassLines; ++pass) {
      const int line = region.first_line + pass * kPassLines + producer_index() / kLineChunks;
      fragment.rows[pass] = line >= region.end_line ? -1 : kTopK ? assignments[line] : line;
    }
    return fragment;
  }
};

// Loads weights of any format, which each producer thread dequantises a vector at a time.
template <class Reader, int kWidth>
struct DequantLoader {
  Matrix matrix;

  static constexpr int kLineVecs = kBlockK / Reader::kVec, kVecChunks = Reader::kVec / kChunkElements;
  static_assert(kLineVecs * Reader::kVec == kBlockK);

  template <int kLines, int kAtoms>
  struct LoadFragment {
    static constexpr int kLoadKinds = kByStores, kChunks = kAtoms * kLines * kLineChunks;
    static constexpr int kVecs = kAtoms * kLines * kLineVecs, kPasses = ceil_div(kVecs, kProducers);
    Reader vecs[kPasses];

    // Calls `use(pass, atom, line, vector in that line)` for this producer's share.
    WS_DEVICE static void each(auto use) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const uint32 vec = pass * kProducers + producer_index();
        if (kVecs % kProducers && vec >= kVecs) break;
        use(pass, kAtoms > 1 ? vec / kLineVecs / kLines : 0, vec / kLineVecs % kLines, vec % kLineVecs);
      }
    }

    WS_DEVICE void store(uint128* atoms, auto&) const {
      each([&](int pass, int atom, int line, int vec) {
        const auto values = vecs[pass].template elements<Element>();
#pragma unroll
        for (int i = 0; i < kVecChunks; ++i) {
          store_shared(reinterpret_cast<SwizzledAtom<kLines>*>(atoms)[atom].chunk(line, vec * kVecChunks + i),
                       values.chunk[i]);
        }
      });
    }
  };

  template <int kLines, int kAtoms>
  WS_DEVICE LoadFragment<kLines, kAtoms> fetch(Region region) const {
    LoadFragment<kLines, kAtoms> fragment = {};
    fragment.each([&](int pass, int atom, int line, int vec) {
      line += region.first_line, vec += uint32(region.first_column) / Reader::kVec + atom * kLineVecs;
      if (line < region.end_line && vec < kWidth / Reader::kVec) {
        fragment.vecs[pass] = Reader::load(matrix, region.expert, line, vec);
      }
    });
    return fragment;
  }
};

#if HOPPER
// Loads aligned 16-bit rows by TMA. It ignores `end_line`: lines are zeros only past the matrix's end.
template <int kRank>
struct TmaLoader {
  TensorMap map;

  template <int kLines, int kAtoms>
  struct LoadFragment {
    static constexpr int kLoadKinds = kByTma, kChunks = kAtoms * kLines * kLineChunks;
    const TensorMap* map;
    Region region;

    WS_DEVICE void store(uint128* atoms, Barrier& full) const {
      if (producer_index()) return;
      full.expect(kChunks * sizeof(uint128));
#pragma unroll
      for (int atom = 0; atom < kAtoms; ++atom) {
        uint128* target = atoms + atom * kLines * kLineChunks;
        const int column = region.first_column + atom * kBlockK;
        if constexpr (kRank == 2) tma_load(target, *map, {region.first_line, column}, full);
        if constexpr (kRank == 3) tma_load(target, *map, {region.expert, region.first_line, column}, full);
      }
    }
  };

  template <int kLines, int kAtoms>
  WS_DEVICE LoadFragment<kLines, kAtoms> fetch(Region region) const {
    return {&map, region};
  }
};
#endif

// Two load fragments, the second right after the first in shared memory.
template <class First, class Second>
struct Concatenated {
  static constexpr int kLoadKinds = First::kLoadKinds | Second::kLoadKinds, kChunks = First::kChunks + Second::kChunks;
  First first;
  Second second;

  WS_DEVICE void store(uint128* atoms, auto& full) const {
    first.store(atoms, full);
    second.store(atoms + First::kChunks, full);
  }
};

template <class First, class Second>
WS_DEVICE Concatenated<First, Second> concatenate(const First& first, const Second& second) {
  return {first, second};
}

// A K tile of a K-major operand, whose kCount rows of M or N are the matrix's rows from `first` on.
template <int kCount>
WS_DEVICE auto fetch_k_major(const auto& loader, int expert, int first, int end, int k_tile) {
  return loader.template fetch<kCount, 1>({expert, first, end, k_tile * kBlockK});
}

// A K tile of an MN-major operand: M or N runs along the matrix's columns from `first` on, and K along its rows.
template <int kCount>
WS_DEVICE auto fetch_mn_major(const auto& loader, int expert, int first, int first_k, int end_k) {
  return loader.template fetch<kBlockK, kCount / kBlockK>({expert, first_k, end_k, first});
}

}  // namespace ws::gemm
