// The MoE layer's first half by IMMA: intermediate[assignment][i] = activate(gate_i . x, up_i . x), kept in FP32.
//
// A block owns some intermediate values of one assignment. Assignments vary fastest over the grid, so two tokens that
// chose the same expert read it at the same time and share it in L2.
#include "ops/gemm/imma.cuh"
#include "ops/moe/decode.cuh"

using Config = ImmaConfig<1, WARPS_PER_ROW, WARPS, PASSES, LOADS_IN_FLIGHT>;
using Routes = DecodeRoutes<Config::kWarps>;
using In = INPUT;  // of x
constexpr bool kNormed = NORMED;
constexpr Activation kActivation = Activation::ACTIVATION;

// A tile is eight rows of the gate, and then the same eight of the up projection.
constexpr int kTileValues = kTileRows / 2, kBlockValues = Config::kBlockRows / 2;

extern "C" __global__ void __launch_bounds__(Config::kThreads, MIN_BLOCKS_PER_SM)
    imma_gate_up(const In* x, const float* norm_weight, float epsilon, Routes routes, Projection gate, Projection up,
                 float alpha, float limit, float* intermediate, ExpertTable table, SharedExpert shared_expert) {
  __shared__ Routes::Slots slots;
  auto& shared = ImmaStorage<Config, kHidden>::get<SHARED_BYTES>();
  const int assignment = blockIdx.x, token = assignment / kSlots, slot = assignment % kSlots;
  const int first = blockIdx.y * kBlockValues, value = first + threadIdx.x;
  const bool stores = threadIdx.x < ws::min(kBlockValues, kIntermediate - first);

  // `ready()` comes between the loads of the first weights and of x.
  const auto compute = [&]<class Lines>(const Projection& gate, const Projection& up, int expert, auto ready) {
    auto mainloop = start_imma<Config, Lines>([&](int tile, int row, int, int line) {
      return load_gate_up<Lines, Lines, 1>(gate, up, expert, first + tile * kTileValues + row, line);
    });
    const float gate_bias = stores ? gate.bias.at(expert, value) : 0.0f,
                up_bias = stores ? up.bias.at(expert, value) : 0.0f;
    ready();
    shared.x.fill<kNormed>([&](int) { return x + token * kHidden; }, norm_weight);
    mainloop.run(shared);
    sync_block();
    if (!stores) return;

    const int row = threadIdx.x / kTileValues * kTileRows + threadIdx.x % kTileValues;
    const float factor = shared.x.inverse_rms<kNormed>(0, epsilon);
    intermediate[assignment * kIntermediate + value] =
        activate<kActivation>(fmaf(shared.sum(0, row), factor, gate_bias),
                              fmaf(shared.sum(0, row + kTileValues), factor, up_bias), alpha, limit);
  };

  if (kSharedSlots > 0 && slot >= kTopK) {  // it needs no routing, so its weights load while the router runs
    return compute.operator()<Line<SHARED_READER, kHidden>>(shared_expert.gate, shared_expert.up, slot - kTopK,
                                                            [] { pdl_wait_and_launch(); });
  }

  pdl_wait_and_launch();
  routes.find(slots, token, slot);
  sync_block();
  const int expert = slots.expert[slot];
  if (!routed(expert)) {
    if (stores) intermediate[assignment * kIntermediate + value] = 0.0f;
    return;
  }
  if (kOffloaded && blockIdx.y == 0 && threadIdx.x == 0) table.count(expert);
  compute.operator()<Line<READER, kHidden>>(Located{gate, table}.of(expert), Located{up, table}.of(expert), expert,
                                            [] {});
}
