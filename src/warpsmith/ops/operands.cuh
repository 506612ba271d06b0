// The two arithmetics of a staged product. Each names a slice, which is a few consecutive values of one row, and has:
//
//   kSlice, kPieces   how many values that is, and how many 16-byte pieces hold them in shared memory
//   kPiecesAtOnce     how many of those `add_product` takes
//   Activations       where a matrix of them lies: `fetch(slice)`, and `store(index, value)` from a whole warp
//   Weights<Reader>   `fetch` issues a slice's loads, `slice()` decodes it, and `add_product` multiplies it; that
//                     needs kTerms of its terms, and kActivationTerms of the activations'
#pragma once

#include "formats/readers.cuh"

namespace ws {

template <int kPieces>
struct Slice {
  uint128 piece[kPieces];
  float term[2];  // scales and their like
};

// Block formats as whole numbers, times activations rounded to int8: four products an instruction.
//
// Each 32 activations share the scale largest / 127, so none moves by more than largest / 254. The weights are exact.
struct Dp4a {
  static constexpr int kSlice = 32, kPieces = 2, kPiecesAtOnce = 2;
  using Staged = Slice<kPieces>;

  // The terms are the scale, and the sum of the rounded values, which a weight's offset multiplies.
  struct Activations {
    int8* codes;
    float* scales;

    struct Fetched {
      Vector<int8, kSlice> codes;
      float scale;

      WS_DEVICE Staged slice() const {
        int sum = 0;
#pragma unroll
        for (int i = 0; i < kSlice / 4; ++i) sum = dp4a(codes.word(i), 0x01010101, sum);
        return {{codes.piece[0], codes.piece[1]}, {scale, scale * sum}};
      }
    };

    WS_DEVICE Fetched fetch(int64 slice) const {
      return {Vector<int8, kSlice>::load(codes + slice * kSlice), scales[slice]};
    }

    // The lanes hold one slice, in order. An infinity or a NaN passes to the scale, and so to every product.
    WS_DEVICE void store(int64 index, float value) const {
      constexpr float kTiny = 0x1p-100f;     // keeps the reciprocal finite
      constexpr float kRounder = 0x1.8p23f;  // a sum with this has the nearest integer in its low bits
      const float largest = as_float(warp_max(ws::max(as_bits(fabsf(value)), as_bits(kTiny))));
      codes[index] = static_cast<int8>(as_bits(fmaf(value, 127.0f / largest, kRounder)));
      if (lane_index() == 0) scales[index / kSlice] = largest * (1.0f / 127);
    }
  };

  // The terms are the scale, and then the offset or the second half's scale if the format has one. One with
  // two of each hands on its two words of header instead, and its offsets multiply sums that are made on the spot.
  template <class Reader>
  struct Weights {
    static constexpr int kRuns = kSlice / Reader::kRun;
    static constexpr bool kTwoScales = Reader::kSpan < Reader::kRun, kOffset = Reader::kOffset;
    static constexpr int kTerms = kTwoScales || kOffset ? 2 : 1, kActivationTerms = kOffset && !kTwoScales ? 2 : 1;
    static_assert(Reader::kBlock >= kSlice);
    Reader run[kRuns];

    WS_DEVICE void fetch(const Matrix& matrix, int expert, int row, int slice) {
#pragma unroll
      for (int i = 0; i < kRuns; ++i) run[i] = Reader::load(matrix, expert, row, slice * kRuns + i);
    }

    WS_DEVICE Staged slice() const {
      if constexpr (kTwoScales && kOffset) {
        return {{run[0].integers(0), run[0].integers(1)},
                {as_float(run[0].format.scales), as_float(run[0].format.factors)}};
      }
      const Affine affine = run[0].format.affine(0);
      return {{run[0].integers(0), run[kRuns - 1].integers(kPieces - kRuns)},
              {affine.scale, kTwoScales ? run[0].format.affine(1).scale : affine.offset}};
    }

    WS_DEVICE static float add_product(const Staged& weights, const Staged& x, float sum) {
      if constexpr (kTwoScales && kOffset) {
        const decltype(Reader::format) format = {{}, as_bits(weights.term[0]), as_bits(weights.term[1])};
        constexpr uint128 kOnes = {0x01010101, 0x01010101, 0x01010101, 0x01010101};
        float scaled = 0.0f;
#pragma unroll
        for (int i = 0; i < kPieces; ++i) {
          const auto [scale, offset] = format.affine(i);
          scaled = fmaf(scale, dot(weights.piece[i], x.piece[i], 0), fmaf(offset, dot(kOnes, x.piece[i], 0), scaled));
        }
        return fmaf(scaled, x.term[0], sum);
      }
      const int front = dot(weights.piece[0], x.piece[0], 0);
      const int back = dot(weights.piece[1], x.piece[1], kTwoScales ? 0 : front);
      const float scaled = kTwoScales ? fmaf(weights.term[0], front, weights.term[1] * back) : weights.term[0] * back;
      return fmaf(scaled, x.term[0], kOffset ? fmaf(weights.term[1], x.term[1], sum) : sum);
    }
  };

 private:
  WS_DEVICE static int dot(const uint128& a, const uint128& b, int sum) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sum = dp4a(a.word[i], b.word[i], sum);
    return sum;
  }
};

// Any weights as 16-bit floats, times the activations as they are, on the FP32 units. A slice is one run.
template <class Element, int kRun>
struct Fma {
  static constexpr int kSlice = kRun, kPieces = kRun / 8, kPiecesAtOnce = 1;
  using Staged = Slice<kPieces>;

  struct Run {
    Vector<Element, kRun> values;

    WS_DEVICE Staged slice() const {
      Staged staged = {};
#pragma unroll
      for (int i = 0; i < kPieces; ++i) staged.piece[i] = values.piece[i];
      return staged;
    }
  };

  struct Activations {
    Element* values;
    const void* no_scales;

    WS_DEVICE Run fetch(int64 slice) const { return {Vector<Element, kRun>::load(values + slice * kSlice)}; }
    WS_DEVICE void store(int64 index, float value) const { values[index] = from_float<Element>(value); }
  };

  template <class Reader>
  struct Weights {
    static constexpr int kTerms = 0, kActivationTerms = 0;
    Reader run;

    WS_DEVICE void fetch(const Matrix& matrix, int expert, int row, int slice) {
      run = Reader::load(matrix, expert, row, slice);
    }
    WS_DEVICE Staged slice() const { return Run{run.template elements<Element>()}.slice(); }

    WS_DEVICE static float add_product(const Slice<1>& weights, const Slice<1>& x, float sum) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Pair a = unpack<Element>(weights.piece[0].word[i]), b = unpack<Element>(x.piece[0].word[i]);
        sum = fmaf(a.high, b.high, fmaf(a.low, b.low, sum));
      }
      return sum;
    }
  };
};

}  // namespace ws
