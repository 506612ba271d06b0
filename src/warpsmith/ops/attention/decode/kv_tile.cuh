// Sixteen keys or values in a warp's registers, loaded straight into the layout of `mma` operands.
//
// A row is cut into segments of 64 columns. Every load instruction takes one segment from each of four rows. Keys and
// values differ only in which lane gets which eight columns; online_softmax.cuh says why. Rows too wide for one warp
// are shared out, in whole segments, among all the warps of the block.
#pragma once

#include "e4m3.cuh"

namespace ws {

constexpr int kTileKeys = 16;  // the k extent of one `mma`
constexpr int kStepRows = 4;   // the rows under one load instruction
constexpr int kSteps = kTileKeys / kStepRows;
constexpr int kVec = 8;
constexpr int kSegmentColumns = 64;

// A lane's eight columns of a segment, in the type of the cache.
template <class KvElement>
struct alignas(kVec * sizeof(KvElement)) KvVec {
  static constexpr int kWords = kVec * sizeof(KvElement) / sizeof(uint32);
  uint32 word[kWords];

  WS_DEVICE static KvVec load(const KvElement* address) { return *reinterpret_cast<const KvVec*>(address); }

  WS_DEVICE static KvVec load_streamed(const KvElement* address) {
    if constexpr (sizeof(KvVec) == sizeof(uint128)) {
      const uint128 words = load_streaming(reinterpret_cast<const uint128*>(address));
      return {{words.word[0], words.word[1], words.word[2], words.word[3]}};
    } else {
      return load(address);
    }
  }

  // Two adjacent columns as 16-bit floats, which hold every FP8 value exactly.
  template <class Element>
  WS_DEVICE uint32 pair(int index) const {
    if constexpr (kSame<KvElement, Element>) {
      return word[index];
    } else {
      const auto [low, high] = unpack_e4m3(word[index / 2] >> index % 2 * 16);
      return pack<Element>(low, high);
    }
  }
};

enum class Side { kKeys, kValues };

// A row is padded with zeros to whole segments.
template <class KvElement, int kHeadDim, Side kSide, int kWarpCount>
struct KvTile {
  static constexpr int kWarpsPerRow = kWarpCount;
  static constexpr int kSegments = ceil_div(kHeadDim, kWarpsPerRow* kSegmentColumns);  // in this warp
  static constexpr bool kIsKeys = kSide == Side::kKeys;
  KvVec<KvElement> vec[kSteps][kSegments];

  WS_DEVICE static int first_segment() { return kWarpsPerRow == 1 ? 0 : warp_index() * kSegments; }
  WS_DEVICE static bool holds(int column) {
    return kWarpsPerRow * kSegments * kSegmentColumns == kHeadDim || column < kHeadDim;
  }

  WS_DEVICE static int row(int step) { return step * kStepRows + (kIsKeys ? lane_index() / 8 : lane_index() % 4); }
  WS_DEVICE static int column(int segment) {
    return (first_segment() + segment) * kSegmentColumns + (kIsKeys ? lane_index() % 8 : lane_index() / 4) * kVec;
  }

  WS_DEVICE void load(const KvElement* rows) {
    const KvElement* lane_start = rows + row(0) * kHeadDim + column(0);
    gather([&](int step) { return lane_start + step * kStepRows * kHeadDim; });
  }

  // Loads rows that may lie anywhere: `locate(step)` is the address of `column(0)` in `row(step)`.
  template <class Locate>
  WS_DEVICE void gather(Locate locate) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const KvElement* lane_start = locate(step);
#pragma unroll
      for (int segment = 0; segment < kSegments; ++segment) {
        vec[step][segment] = holds(column(segment))
                                 ? KvVec<KvElement>::load_streamed(lane_start + segment * kSegmentColumns)
                                 : KvVec<KvElement>{};
      }
    }
  }

  // These keys in the layout of values, so that MLA's latents, which are both, are read only once.
  WS_DEVICE auto as_values() const {
    KvTile<KvElement, kHeadDim, Side::kValues, kWarpsPerRow> values;
    each([&](int step, int segment) {
#pragma unroll
      for (int i = 0; i < KvVec<KvElement>::kWords; ++i) {
        values.vec[step][segment].word[i] =
            shuffle(vec[step][segment].word[i], lane_index() % 4 * 8 + lane_index() / 4);
      }
    });
    return values;
  }

  // Replaces row `last` and the `earlier` rows before it. The one that is `age` rows before it lies at `source(age)`.
  template <class Source>
  WS_DEVICE void replace(int last, uint32 earlier, Source source) {
    each([&](int step, int segment) {
      const uint32 age = last - row(step);
      if (age > earlier || !holds(column(segment))) return;
      vec[step][segment] = KvVec<KvElement>::load(source(age) + column(segment));
    });
  }

  WS_DEVICE void clear_outside(int first, int last) {
    each([&](int step, int segment) {
      if (row(step) < first || row(step) > last) vec[step][segment] = {};
    });
  }

 private:
  template <class Visit>
  WS_DEVICE static void each(Visit visit) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int segment = 0; segment < kSegments; ++segment) visit(step, segment);
    }
  }
};

}  // namespace ws
