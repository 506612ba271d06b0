// The MoE layer's second half by the GEMV: y[token][h] = sum over slots of weight * (down_h . intermediate + bias_h).
//
// A group of lanes owns a few outputs of one token. It walks the token's experts as if their rows were laid end to end,
// and accumulates in FP32 registers, so there is no result of each expert to combine. The routing is older than the
// previous kernel, so PDL lets the first weights load while that one still runs.
#include "ops/gemm/gemv.cuh"
#include "ops/moe/decode.cuh"

using Config = GemvConfig<ROWS, WARPS_PER_ROW, WARPS, LOADS_IN_FLIGHT, SMEM_INPUT, GROUPS_PER_WARP>;
using Group = Config::Group;
constexpr int kRows = Config::kRows;

using Routes = DecodeRoutes<Config::kWarps>;
using Reader = READER;
using SharedReader = SHARED_READER;
using Out = OUTPUT;

constexpr int kRowVecs = kIntermediate / Reader::kVec;

extern "C" __global__ void __launch_bounds__(Config::kThreads, MIN_BLOCKS_PER_SM)
    gemv_down(const float* intermediate, Routes routes, Projection down, Output<Out> y, float scale, ExpertTable table,
              Matrix shared) {
  __shared__ Routes::Slots slots;
  using Weights = Rows<Reader, kRows>;
  const int token = blockIdx.x;
  const int first_row = blockIdx.y * Config::kBlockRows + Group::index() * kRows;
  const int row = first_row + Group::lane();
  const bool stores = Group::lane() < kRows && row < kHidden;
  const Located downs{down, table};
  Config::Input<float, Reader::kVec, kSlots * kIntermediate> x(intermediate + token * kSlots * kIntermediate, nullptr);

  routes.find(slots, token);
  sync_block();
  float acc[kRows] = {}, base = 0.0f, bias = 0.0f;
  const auto add_routed = [&] {
    gemv<Config, kTopK * kRowVecs>(
        acc, x,
        [&](uint32 vec) {
          const int expert = slots.expert[vec / kRowVecs];
          return routed(expert) ? Weights::load<kHidden>(downs.of(expert).weight, expert, first_row, vec % kRowVecs)
                                : Weights{};
        },
        [&] {
          routes.weigh(slots, token);
          if (down.bias.values) sync_block();
          if (stores) bias = slots.weighted(down.bias, row);
          pdl_wait_and_launch();
          x.fetch();
          if (stores) base = y.base(token * kHidden + row);
          x.commit();
        },
        [&](uint32 vec) { return slots.weight[vec / kRowVecs]; });
  };
  // A shared expert's weights arrive while the routed ones are multiplied, if that holds few registers.
  constexpr bool kOverlapShared = kSharedSlots > 0 && kSharedSlots * kRowVecs <= Config::kLanes;
  if constexpr (!kOverlapShared) add_routed();
  if constexpr (kSharedSlots > 0) {
    const float weight = shared_weight(routes, token);
    gemv<Config, kSharedSlots * kRowVecs>(
        acc, SharedInput<decltype(x), kTopK * kRowVecs>{x},
        [&](int vec) { return Rows<SharedReader, kRows>::load<kHidden>(shared, 0, first_row, vec); },
        [&] {
          if constexpr (kOverlapShared) add_routed();
        },
        [&](int) { return weight; });
  }

  const float total = Group::sum(acc);
  if (stores) y.store(token * kHidden + row, base, scale, total + bias);
}
