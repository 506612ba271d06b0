// Brings weights as far as L2, which costs no register. It cannot change a result, so a kernel may do it before
// `pdl_wait_and_launch` even for weights that the previous one is still writing.
#pragma once

#include "formats/reader.cuh"

namespace ws {

// One of `count` threads that share a prefetch. They take its requests in turn, from the front.
struct L2Prefetcher {
  static constexpr int kRequestBytes = 1024;
  int index, count;

  // The threads of a grid's first blocks.
  WS_DEVICE static L2Prefetcher among(int blocks, int threads) {
    return {int(threadIdx.x * blocks + blockIdx.x), blocks * threads};
  }

  // A matrix's first rows, if nothing lies between them.
  template <class Reader, int kWidth>
  WS_DEVICE void rows(const Matrix& matrix, int rows) const {
    constexpr Footprint kUnit = Reader::kFootprint;
    constexpr int kRowUnits = ceil_div(kWidth, kUnit.weights);
    if (matrix.row_stride != kRowUnits) return;
    bytes(static_cast<const char*>(matrix.codes), rows * kRowUnits * kUnit.code_bytes);
    if (kUnit.header_bytes) bytes(static_cast<const char*>(matrix.headers), rows * kRowUnits * kUnit.header_bytes);
  }

  // Less any ends that are not aligned.
  WS_DEVICE void bytes(const char* first, int size) const {
    const int skipped = -reinterpret_cast<uint64>(first) % sizeof(uint128);
    const int end = size - (size - skipped & sizeof(uint128) - 1);
    for (int at = skipped + index * kRequestBytes; at < end; at += count * kRequestBytes)
      prefetch(first + at, ws::min(kRequestBytes, end - at));
  }
};

}  // namespace ws
