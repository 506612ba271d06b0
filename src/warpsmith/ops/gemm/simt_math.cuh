// The two inner products of the SIMT GEMM: DP4A and FMA. Each works on a slice, which is a few consecutive K elements
// of one row, and has:
//
//   kSlice, kChunks   the elements in a slice, and the 16-byte chunks that hold them in shared memory
//   kChunksAtOnce     how many of those chunks `multiply_add` takes
//   Activations       a matrix of them in global memory: `fetch(slice)`, and `store(index, value)` from a whole warp
//   Weights<Reader>   `fetch` issues a slice's loads, `slice()` unpacks it, and `multiply_add` multiplies it. That
//   needs
//                     kParams of the slice's quantisation parameters, and kActivationParams of the activations'.
#pragma once

#include "formats/readers.cuh"

namespace ws {

template <int kChunks>
struct Slice {
  uint128 chunk[kChunks];
  float param[2];  // quantisation parameters, such as a scale
};

// DP4A multiplies a block format's integer codes by activations quantised to int8, four at a time.
//
// Each 32 activations share the scale largest / 127, so none moves by more than largest / 254. The weights are exact.
struct Dp4a {
  static constexpr int kSlice = 32, kChunks = 2, kChunksAtOnce = 2;
  using SmemSlice = Slice<kChunks>;

  // The parameters are the scale, and the sum of the quantised values, which a weight's offset multiplies.
  struct Activations {
    int8* codes;
    float* scales;

    struct Fetched {
      Vector<int8, kSlice> codes;
      float scale;

      WS_DEVICE SmemSlice slice() const {
        int sum = 0;
#pragma unroll
        for (int i = 0; i < kSlice / 4; ++i) sum = dp4a(codes.word(i), 0x01010101, sum);
        return {{codes.chunk[0], codes.chunk[1]}, {scale, scale * sum}};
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

  // The parameters are the scale, and then the offset or the second half's scale if the format has one. A format
  // with two of each passes its two words of header instead, and its offsets multiply sums computed on the spot.
  template <class Reader>
  struct Weights {
    static constexpr int kVecs = kSlice / Reader::kVec;
    static constexpr bool kTwoScales = Reader::kSpan < Reader::kVec, kOffset = Reader::kOffset;
    static constexpr int kParams = kTwoScales || kOffset ? 2 : 1, kActivationParams = kOffset && !kTwoScales ? 2 : 1;
    static_assert(Reader::kBlock >= kSlice);
    Reader vec[kVecs];

    WS_DEVICE void fetch(const Matrix& matrix, int expert, int row, int slice) {
#pragma unroll
      for (int i = 0; i < kVecs; ++i) vec[i] = Reader::load(matrix, expert, row, slice * kVecs + i);
    }

    WS_DEVICE SmemSlice slice() const {
      if constexpr (kTwoScales && kOffset) {
        return {{vec[0].integers(0), vec[0].integers(1)},
                {as_float(vec[0].format.scales), as_float(vec[0].format.factors)}};
      }
      const Affine affine = vec[0].format.affine(0);
      return {{vec[0].integers(0), vec[kVecs - 1].integers(kChunks - kVecs)},
              {affine.scale, kTwoScales ? vec[0].format.affine(1).scale : affine.offset}};
    }

    WS_DEVICE static float multiply_add(const SmemSlice& weights, const SmemSlice& x, float sum) {
      if constexpr (kTwoScales && kOffset) {
        const decltype(Reader::format) format = {{}, as_bits(weights.param[0]), as_bits(weights.param[1])};
        constexpr uint128 kOnes = {0x01010101, 0x01010101, 0x01010101, 0x01010101};
        float scaled = 0.0f;
#pragma unroll
        for (int i = 0; i < kChunks; ++i) {
          const auto [scale, offset] = format.affine(i);
          scaled = fmaf(scale, dot(weights.chunk[i], x.chunk[i], 0), fmaf(offset, dot(kOnes, x.chunk[i], 0), scaled));
        }
        return fmaf(scaled, x.param[0], sum);
      }
      const int front = dot(weights.chunk[0], x.chunk[0], 0);
      const int back = dot(weights.chunk[1], x.chunk[1], kTwoScales ? 0 : front);
      const float scaled =
          kTwoScales ? fmaf(weights.param[0], front, weights.param[1] * back) : weights.param[0] * back;
      return fmaf(scaled, x.param[0], kOffset ? fmaf(weights.param[1], x.param[1], sum) : sum);
    }
  };

 private:
  WS_DEVICE static int dot(const uint128& a, const uint128& b, int sum) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sum = dp4a(a.word[i], b.word[i], sum);
    return sum;
  }
};

// FMA multiplies any weights, as 16-bit floats, by the unrounded activations on the FP32 units. A slice is one vector.
template <class Element, int kVec>
struct Fma {
  static constexpr int kSlice = kVec, kChunks = kVec / 8, kChunksAtOnce = 1;
  using SmemSlice = Slice<kChunks>;

  struct Vec {
    Vector<Element, kVec> values;

    WS_DEVICE SmemSlice slice() const {
      SmemSlice result = {};
#pragma unroll
      for (int i = 0; i < kChunks; ++i) result.chunk[i] = values.chunk[i];
      return result;
    }
  };

  struct Activations {
    Element* values;
    const void* no_scales;

    WS_DEVICE Vec fetch(int64 slice) const { return {Vector<Element, kVec>::load(values + slice * kSlice)}; }
    WS_DEVICE void store(int64 index, float value) const { values[index] = from_float<Element>(value); }
  };

  template <class Reader>
  struct Weights {
    static constexpr int kParams = 0, kActivationParams = 0;
    Reader vec;

    WS_DEVICE void fetch(const Matrix& matrix, int expert, int row, int slice) {
      vec = Reader::load(matrix, expert, row, slice);
    }
    WS_DEVICE SmemSlice slice() const { return Vec{vec.template elements<Element>()}.slice(); }

    WS_DEVICE static float multiply_add(const Slice<1>& weights, const Slice<1>& x, float sum) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Pair a = unpack<Element>(weights.chunk[0].word[i]), b = unpack<Element>(x.chunk[0].word[i]);
        sum = fmaf(a.high, b.high, fmaf(a.low, b.low, sum));
      }
      return sum;
    }
  };
};

}  // namespace ws
