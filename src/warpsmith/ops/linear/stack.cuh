// A weight may be a stack of up to three matrices in different formats, as Q, K and V often are.
#pragma once

#include "formats/prefetch.cuh"
#include "ops/rows.cuh"

using namespace ws;

template <class ItsReader, int kItsHeight>
struct Part {
  using Reader = ItsReader;
  static constexpr int kHeight = kItsHeight;
};

struct Stack {
  Matrix part[3];
};

template <class First, class... Rest>
struct Parts {
  static constexpr int kRun = First::Reader::kRun;
  static constexpr int kHeight = (First::kHeight + ... + Rest::kHeight);

  // Each block lies in one part. Calls `body(part, its matrix, the block's first row in it, rows above the part)`.
  template <int kBlockRows, class Body>
  WS_DEVICE static void visit(const Matrix* matrices, int block, Body body, int rows_above = 0) {
    constexpr int kBlocks = ceil_div(First::kHeight, kBlockRows);
    if constexpr (sizeof...(Rest) > 0) {
      if (block >= kBlocks) {
        return Parts<Rest...>::template visit<kBlockRows>(matrices + 1, block - kBlocks, body,
                                                          rows_above + First::kHeight);
      }
    }
    body(First{}, *matrices, block * kBlockRows, rows_above);
  }

  WS_DEVICE static void prefetch_l2(const Matrix& first, Prefetcher prefetcher, int rows) {
    prefetcher.rows<typename First::Reader, WIDTH>(first, ws::min(rows, First::kHeight));
  }
};

using Weight = Parts<PARTS>;   // each is Part<reader, rows>
constexpr int kWidth = WIDTH;  // of every row

constexpr bool kSettled = SETTLED;  // whether the weights are older than the previous kernel
constexpr int kEarlyBlocks = EARLY_BLOCKS, kEarlyRows = EARLY_ROWS;

// Weights that are not settled must wait for that kernel. The first blocks bring their first rows into L2 meanwhile.
WS_DEVICE void wait_for_weights(const Stack& weight, int threads) {
  if (kSettled) return;
  if (blockIdx.x < kEarlyBlocks)
    Weight::prefetch_l2(weight.part[0], Prefetcher::among(kEarlyBlocks, threads), kEarlyRows);
  pdl_wait_and_launch();
}
