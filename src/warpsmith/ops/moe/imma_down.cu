// The MoE layer's second half by IMMA, for tokens that seldom share an expert:
//
//   y[token][h] = sum over slots of weight * (down_h . intermediate + bias_h)
//
// A block owns some outputs of one token. It takes the token's experts as if their rows were laid end to end, with the
// routing weights folded into the input, so there is no result of each expert to combine. The routing is older than the
// previous kernel, so PDL lets the first weights load while that one still runs.
#include "ops/gemm/imma.cuh"
#include "ops/moe/decode.cuh"

using Config = ImmaConfig<1, WARPS_PER_ROW, WARPS, PASSES, LOADS_IN_FLIGHT>;
using Routes = DecodeRoutes<Config::kWarps>;
using Reader = READER;
using SharedReader = SHARED_READER;
using Lines = Line<Reader, kIntermediate>;
using Out = OUTPUT;

constexpr int kRouted = kTopK * kIntermediate, kSharedWidth = ws::max(kSharedSlots, 1) * kIntermediate;

// A shared expert's weights arrive while the routed ones are multiplied, if they are one line for each warp.
constexpr bool kOverlapShared =
    kSharedSlots > 0 && Config::kPasses == 1 && Line<SharedReader, kSharedWidth>::kRowLines <= Config::kSplits;

extern "C" __global__ void __launch_bounds__(Config::kThreads, MIN_BLOCKS_PER_SM)
    imma_down(const float* intermediate, Routes routes, Projection down, Output<Out> y, float scale, ExpertTable table,
              Matrix shared_down) {
  __shared__ Routes::Slots slots;
  auto& shared = ImmaStorage<Config, kSlots * kIntermediate>::get<SHARED_BYTES>();
  const int token = blockIdx.x, first_row = blockIdx.y * Config::kBlockRows, row = first_row + threadIdx.x;
  const bool stores = threadIdx.x < ws::min(Config::kBlockRows, kHidden - first_row);

  float base = 0.0f, bias = 0.0f;

  const auto add_routed = [&] {
    routes.find(slots, token);
    sync_block();
    auto mainloop = start_imma<Config, Lines, kTopK>([&](int tile, int quad, int slot, int line) {
      using Weights = Rows<Lines, kLaneRows>;
      const int expert = slots.expert[slot], row = first_row + tile * kTileRows + quad;
      if (!routed(expert)) return Weights{};
      return Weights::load<kHidden, kQuads>(Located{down, table}.of(expert).weight, expert, row, line);
    });
    routes.weigh(slots, token);
    const float weight_of_shared = kSharedSlots > 0 ? shared_weight(routes, token) : 0.0f;
    sync_block();
    if (stores) bias = slots.weighted(down.bias, row);
    pdl_wait_and_launch();

    if (stores) base = y.base(token * kHidden + row);
    shared.x.fill(
        [&](int) { return intermediate + token * kSlots * kIntermediate; },
        [&](int k) { return shared.x.all(k < kRouted ? slots.weight[k / kIntermediate] : weight_of_shared); });
    mainloop.run(shared);
  };
  if constexpr (!kOverlapShared) add_routed();
  if constexpr (kSharedSlots > 0) {
    auto mainloop = start_imma<Config, SharedReader, kHidden, kSharedWidth>(shared_down, first_row);
    if constexpr (kOverlapShared) add_routed();
    mainloop.run<kRouted, true>(shared);
  }
  sync_block();
  if (stores) y.store(token * kHidden + row, base, scale, shared.sum(0, threadIdx.x) + bias);
}
