// NVFP4 and INT4, the four-bit formats of safetensors checkpoints, as `Packed` formats. `repack.py` writes each
// `Header`.
#pragma once

#include "formats/gguf.cuh"

namespace ws {

// MXFP4's codes, with an E4M3 factor for each 16 and one scale for the whole tensor. Every block has a copy of that
// scale, so that rows of different tensors slice and stack freely.
struct NVFP4 {
  static constexpr int kVec = 32, kSpan = 16, kBits = MXFP4::kBits, kZero = MXFP4::kZero, kBlockVecs = 8;
  static constexpr bool kOffset = false;
  struct Header {
    float scale;        // halved, since the codes are doubled
    uint16 factors[8];  // a byte for each span
  };
  float scale;
  uint32 factors;

  WS_DEVICE static NVFP4 of(const Header& header, int vec) { return {header.scale, header.factors[vec]}; }
  WS_DEVICE Affine affine(int span) const {
    const Pair pair = unpack_e4m3(factors);
    return {scale * (span ? pair.high : pair.low)};
  }
  WS_DEVICE static Octet octet(const uint128& codes, int i) { return MXFP4::octet(codes, i); }
};

// scale * (code - zero), for each group of kGroup weights. The header is the scale in FP32, with the zero point in its
// four lowest bits, which an FP16 or BF16 scale does not reach.
template <int kGroup>
struct INT4 : Linear<4, 0, true> {
  static constexpr int kBlockVecs = kGroup / kVec;
  using Header = uint32;
  uint32 scale_and_zero;

  WS_DEVICE static INT4 of(const Header& header, int) { return {{}, header}; }
  WS_DEVICE Affine affine(int) const {
    const float scale = as_float(scale_and_zero & ~15u);
    return {scale, -(scale * (scale_and_zero & 15))};
  }
};

}  // namespace ws
