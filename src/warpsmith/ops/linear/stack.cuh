// A weight may be a stack of up to three matrices in different formats, as Q, K and V often are.
#pragma once

#include "formats/prefetch.cuh"
#include "ops/gemm/epilogue.cuh"
#include "ops/gemm/weight_rows.cuh"

using namespace ws;

template <class Reader_, int kN_, int kBlocks_>
struct Part {
  using Reader = Reader_;
  static constexpr int kN = kN_, kBlocks = kBlocks_;
};

struct Stack {
  Matrix part[3];
};

template <class First, class... Rest>
struct Parts {
  static constexpr int kN = (First::kN + ... + Rest::kN);

  // Each block lies in one part. Calls `body(part, its matrix, the block's index in it, rows above the part)`.
  template <class Body>
  WS_DEVICE static void visit(const Matrix* matrices, int block, Body body, int rows_above = 0) {
    if constexpr (sizeof...(Rest) > 0) {
      if (block >= First::kBlocks)
        return Parts<Rest...>::visit(matrices + 1, block - First::kBlocks, body, rows_above + First::kN);
    }
    body(First{}, *matrices, block, rows_above);
  }

  WS_DEVICE static void prefetch_l2(const Matrix& first, L2Prefetcher prefetcher, int rows) {
    prefetcher.rows<typename First::Reader, K>(first, ws::min(rows, First::kN));
  }
};

using Weight = Parts<PARTS>;  // each is Part<reader, rows, blocks>
constexpr int kK = K;         // of every row

using Element = ELEMENT;  // the model's type, which the bias has
using Out = OUTPUT;

struct Epilogue {
  Bias<Element> bias;
  Output<Out> y;
  float scale;
};

constexpr bool kStaticWeights = STATIC_WEIGHTS;  // whether the previous kernel cannot have written the weights
constexpr int kPrefetchBlocks = PREFETCH_BLOCKS, kPrefetchRows = PREFETCH_ROWS;

// Other weights must wait for that kernel. Meanwhile the first blocks prefetch their first rows into L2.
WS_DEVICE void wait_for_weights(const Stack& weight, int threads) {
  if (kStaticWeights) return;
  if (blockIdx.x < kPrefetchBlocks)
    Weight::prefetch_l2(weight.part[0], L2Prefetcher::among(kPrefetchBlocks, threads), kPrefetchRows);
  pdl_wait_and_launch();
}
