// What block formats share. They lie in two planes: the codes, of which a vector is one load, so that a warp's loads
// are whole lines, and a header for each block with everything else. `quant_formats.py` puts them there.
#pragma once

#include "formats/reader.cuh"

namespace ws {

// Finds a vector's codes and its block's header.
template <class Header, int kBlockVecs, class Codes = uint128>
struct BlockAddress {
  const Codes* codes;
  const Header* header;
  int vec;  // within the block

  WS_DEVICE BlockAddress(const Matrix& matrix, int expert, int row, uint32 vec_in_row) : vec(vec_in_row % kBlockVecs) {
    const uint32 block = expert * static_cast<uint32>(matrix.expert_stride) +
                         row * static_cast<uint32>(matrix.row_stride) + vec_in_row / kBlockVecs;
    codes = static_cast<const Codes*>(matrix.codes) + (block * kBlockVecs + vec);
    header = static_cast<const Header*>(matrix.headers) + block;
  }
};

struct Affine {
  float scale, offset;
};

// The reader of a format whose weights are scale * (code - kZero) + offset, with unsigned codes of kBits bits.
// A `Format` holds one vector's share of a header, and has:
//
//   Header, kBlockVecs, kVec, kBits, kZero
//   kSpan                  how many consecutive weights share a scale
//   kOffset                whether there is an offset at all
//   of(header, vec)        loads the share
//   octet(codes, i)        codes 8i to 8i + 7, a byte each
//   affine(span)           a span's scale and offset
template <class Format, class Codes = uint128>
struct Packed {
  static constexpr int kVec = Format::kVec, kSpan = Format::kSpan, kZero = Format::kZero;
  static constexpr int kBlock = kVec * Format::kBlockVecs;
  static constexpr bool kOffset = Format::kOffset;
  static constexpr Footprint kFootprint = {kBlock, Format::kBlockVecs * sizeof(Codes), sizeof(typename Format::Header)};
  Codes codes;
  Format format;

  WS_DEVICE static Packed load(const Matrix& matrix, int expert, int row, int vec) {
    const BlockAddress<typename Format::Header, Format::kBlockVecs, Codes> place(matrix, expert, row, vec);
    return {load_streaming(place.codes), Format::of(*place.header, place.vec)};
  }

  // An even vector and the next, for half the address arithmetic of two loads.
  WS_DEVICE static void load_pair(Packed (&pair)[2], const Matrix& matrix, int expert, int row, int vec) {
    constexpr int kVecs = Format::kBlockVecs;
    static_assert(kVecs == 1 || kVecs % 2 == 0);
    const BlockAddress<typename Format::Header, kVecs, Codes> place(matrix, expert, row, vec);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      pair[i] = {load_through_l1(place.codes + i), Format::of(place.header[i / kVecs], place.vec + i % kVecs)};
  }

  // One vector, whose neighbour another load will want.
  WS_DEVICE static Packed load_half(const Matrix& matrix, int expert, int row, int vec) {
    const BlockAddress<typename Format::Header, Format::kBlockVecs, Codes> place(matrix, expert, row, vec);
    return {load_through_l1(place.codes), Format::of(*place.header, place.vec)};
  }

  WS_DEVICE void decode(float* values) const {
#pragma unroll
    for (int i = 0; i < kVec; ++i) {
      const Affine affine = format.affine(i / kSpan);
      values[i] = affine.scale * (raised(i) - kRaisedZero);
      if constexpr (Format::kOffset) values[i] += affine.offset;
    }
  }

  // One multiply-add a weight: the scale comes out of the sum, and the rest is a multiple of the sum of x,
  // which the rows of a lane share.
  WS_DEVICE float dot(const Activations<kVec>& x) const {
    float total = 0.0f;
#pragma unroll
    for (int first = 0; first < kVec; first += kSpan) {
      const float x_sum = kSpan > kSummed ? x.sum[0] + x.sum[x.kSums - 1] : x.sum[first / kSummed];
      float sum = -kRaisedZero * x_sum;
#pragma unroll
      for (int i = first; i < first + kSpan; ++i) sum = fmaf(raised(i), x.value[i], sum);
      const Affine affine = format.affine(first / kSpan);
      total = fmaf(affine.scale, sum, total);
      if constexpr (Format::kOffset) total = fmaf(affine.offset, x_sum, total);
    }
    return total;
  }

  template <class Element>
  WS_DEVICE Vector<Element, kVec> elements() const {
    float values[kVec];
#pragma unroll
    for (int i = 0; i < kVec; ++i) {
      const Affine affine = format.affine(i / kSpan);
      values[i] = fmaf(raised(i), affine.scale, fmaf(-kRaisedZero, affine.scale, affine.offset));
    }
    return Vector<Element, kVec>::of(values);
  }

  // The vector over kScaleDown in BF16, in half the instructions of `elements`, at the price of rounding the scale
  // first. A bare byte is the BF16 number byte * 2^-133, so no conversion is needed; kScaleDown keeps the factor that
  // undoes that finite. kZero is a power of two, so its multiple of the rounded scale is exact.
  static constexpr float kScaleDown = 0x1p32f;
  WS_DEVICE Vector<bf16, kVec> scaled_down() const {
    const auto both = [](float value) { return pack<bf16>(value, value); };
    Vector<bf16, kVec> vec;
#pragma unroll
    for (int i = 0; i < kVec / 2; ++i) {
      const auto [scale, offset] = format.affine(2 * i / kSpan);
      const uint32 pair = permute_bytes(format.octet(codes, i / 4).word[i / 2 % 2], 0, i % 2 ? 0x4342 : 0x4140);
      if constexpr (kOffset) {  // centred first, which is exact, so that the offset to be rounded is small
        constexpr float kMiddle = 1 << (Format::kBits - 1);
        const uint32 centred = fma_bf16(pair, both(0x1p127f), both(-kMiddle * 0x1p-6f));
        vec.word(i) = fma_bf16(centred, both(scale * (0x1p6f / kScaleDown)),
                               both(fmaf(kMiddle, scale, offset) * (1 / kScaleDown)));
      } else {
        vec.word(i) = fma_bf16(pair, both(scale * 0x1p101f), both(scale * (-Format::kZero / kScaleDown)));
      }
    }
    return vec;
  }

  // code - kZero for weights 16i to 16i + 15, as signed bytes. They pass through excess 128, where no byte borrows.
  WS_DEVICE uint128 integers(int i) const {
    const Octet front = format.octet(codes, 2 * i), back = format.octet(codes, 2 * i + 1);
    uint128 words = {front.word[0], front.word[1], back.word[0], back.word[1]};
    if constexpr (Format::kZero != 0) {
#pragma unroll
      for (uint32& word : words.word) word = (word + (128u - Format::kZero) * 0x01010101) ^ 0x80808080;
    }
    return words;
  }

 private:
  static constexpr float kRaisedZero = kByteBase<Format::kBits> + Format::kZero;

  WS_DEVICE float raised(int index) const {
    return raised_byte<Format::kBits>(format.octet(codes, index / 8).word[index / 4 % 2], index % 4);
  }
};

}  // namespace ws
