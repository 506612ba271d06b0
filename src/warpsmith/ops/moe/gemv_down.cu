// Warp decode, second half: y[token][h] = sum over slots of weight * (down_h . inner[pair] + bias_h).
//
// A warp (or a team) owns a few outputs of one token. It walks the token's experts as if their rows were laid
// end to end, and sums in FP32 registers, so there is no per-expert result to combine. The routing is older
// than the previous kernel, which lets the first weights load while that one still runs.
#include "ops/moe/shared_expert.cuh"
#include "ops/moe/store.cuh"
#include "ops/warp_product.cuh"

using Reader = READER;
using SharedReader = SHARED_READER;
using Out = OUTPUT;

constexpr int kRowRuns = kInner / Reader::kRun;

extern "C" __global__ void __launch_bounds__(kThreads, MIN_BLOCKS_PER_SM)
    gemv_down(const float* inner, Routes routes, Projection down, Output<Out> y, float scale, Store store,
              Matrix shared) {
  __shared__ Slots slots;
  using Weights = Rows<Reader, kRows>;
  const int token = blockIdx.x;
  const int first_row = blockIdx.y * kBlockRows + OwnTeam::index() * kRows;
  const int row = first_row + OwnTeam::lane();
  const bool stores = OwnTeam::lane() < kRows && row < kHidden;
  const Located downs{down, store};
  Input<float, Reader::kRun, kSlots * kInner> x(inner + token * kSlots * kInner, nullptr);

  routes.find(slots, token);
  sync_block();
  float sums[kRows] = {}, base = 0.0f, bias = 0.0f;
  const auto add_routed = [&] {
    warp_product<kTopK * kRowRuns>(
        sums, x,
        [&](uint32 run) {
          const int expert = slots.expert[run / kRowRuns];
          return routed(expert) ? Weights::load<kHidden>(downs.of(expert).weight, expert, first_row, run % kRowRuns)
                                : Weights{};
        },
        [&] {
          routes.weigh(slots, token);
          if (down.bias.values) sync_block();
          if (down.bias.values && stores) {
#pragma unroll
            for (int slot = 0; slot < kTopK; ++slot) {
              const float own = down.bias.at(ws::max(slots.expert[slot], 0), row);
              bias += routed(slots.expert[slot]) ? slots.weight[slot] * own : 0.0f;
            }
          }
          pdl_wait_and_launch();
          x.fetch();
          if (stores) base = y.base(token * kHidden + row);
          x.commit();
        },
        [&](uint32 run) { return slots.weight[run / kRowRuns]; });
  };
  // A shared expert's weights arrive while the routed ones are multiplied, if that holds few registers.
  constexpr bool kEarly = kSharedSlots > 0 && kSharedSlots * kRowRuns <= kLanes;
  if constexpr (!kEarly) add_routed();
  if constexpr (kSharedSlots > 0) {
    const float weight = shared_weight(routes, token);
    warp_product<kSharedSlots * kRowRuns>(
        sums, SharedInput<decltype(x), kTopK * kRowRuns>{x},
        [&](int run) { return Rows<SharedReader, kRows>::load<kHidden>(shared, 0, first_row, run); },
        [&] {
          if constexpr (kEarly) add_routed();
        },
        [&](int) { return weight; });
  }

  const float total = OwnTeam::sum(sums);
  if (stores) y.store(token * kHidden + row, base, scale, total + bias);
}
