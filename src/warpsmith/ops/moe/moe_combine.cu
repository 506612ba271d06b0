// y[token][h] = sum over slots of weight * (products[pair][h] + bias_h). A thread owns a few outputs of one token, and
// takes the slots in order, which gives the same bits every time where atomic sums would not.
#include "ops/moe/layer.cuh"

using Out = OUTPUT;
using Product = PRODUCT;
constexpr bool kWeighted = WEIGHTED;  // whether the products have their weight and bias already

constexpr int kShare = 8;

extern "C" __global__ void __launch_bounds__(kThreads)
    moe_combine(const Product* products, Routes routes, Projection down, Output<Out> y, float scale) {
  const int token = blockIdx.x, first = (blockIdx.y * kThreads + threadIdx.x) * kShare;
  pdl_wait_and_launch();
  if (first >= kHidden) return;

  using Floats = Vector<float, kShare>;
  const int64 index = int64{token} * kHidden + first;
  const Floats base = y.residual ? Floats::load(y.residual + index) : Floats{};
  float totals[kShare] = {};
#pragma unroll 8
  for (int slot = 0; slot < kTopK; ++slot) {  // with no branch, so that the loads are in flight together
    const int pair = token * kTopK + slot, expert = routes.expert(pair);
    const auto product = Vector<Product, kShare>::load(products + int64{pair} * kHidden + first);
    const float weight = kWeighted ? 1.0f : routes.weight(pair);
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      const float term = kWeighted ? product[i] : product[i] + down.bias.at(ws::max(expert, 0), first + i);
      totals[i] = expert == kNoExpert ? totals[i] : fmaf(weight, term, totals[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < kShare; ++i) totals[i] = fmaf(scale, totals[i], base[i]);
  Vector<Out, kShare>::of(totals).store(y.values + index);
}
