// The MoE layer's first half by the GEMV: intermediate[assignment][i] = activate(gate_i . x, up_i . x), kept in FP32.
//
// A group of lanes owns a few intermediate values of one assignment, and streams their gate and up rows. Assignments
// vary fastest over the grid, so two tokens that chose the same expert read it at the same time and share it in L2.
#include "ops/gemm/gemv.cuh"
#include "ops/moe/decode.cuh"

using Config = GemvConfig<ROWS, WARPS_PER_ROW, WARPS, LOADS_IN_FLIGHT, SMEM_INPUT, GROUPS_PER_WARP>;
using Group = Config::Group;
constexpr int kRows = Config::kRows;

using Routes = DecodeRoutes<Config::kWarps>;
using GateReader = GATE_READER;
using UpReader = UP_READER;
using SharedGateReader = SHARED_GATE_READER;
using SharedUpReader = SHARED_UP_READER;
using In = INPUT;  // of x
constexpr bool kNormed = NORMED;
constexpr Activation kActivation = Activation::ACTIVATION;

constexpr int kVec = GateReader::kVec;

extern "C" __global__ void __launch_bounds__(Config::kThreads, MIN_BLOCKS_PER_SM)
    gemv_gate_up(const In* values, const float* norm_weight, float epsilon, Routes routes, Projection gate,
                 Projection up, float alpha, float limit, float* intermediate, ExpertTable table, SharedExpert shared) {
  __shared__ Routes::Slots slots;
  const int assignment = blockIdx.x, token = assignment / kSlots, slot = assignment % kSlots;
  const int first_row = blockIdx.y * Config::kBlockRows + Group::index() * kRows;
  const int row = first_row + Group::lane();
  const bool stores = Group::lane() < kRows && row < kIntermediate;
  Config::Input<In, kVec, kHidden, kNormed> x(values + token * kHidden, norm_weight);
  const auto finish = [&](const auto& x, const float (&acc)[2 * kRows], float gate_bias, float up_bias) {
    const float gate_sum = Group::sum(acc) * x.inverse_rms(epsilon);
    const float up_sum = shuffle(gate_sum, (lane_index() + kRows) % kWarp);
    if (stores) {
      intermediate[assignment * kIntermediate + row] =
          activate<kActivation>(gate_sum + gate_bias, up_sum + up_bias, alpha, limit);
    }
  };

  if (kSharedSlots > 0 && slot >= kTopK) {  // it needs no routing, so its weights load while the router runs
    Config::Input<In, SharedGateReader::kVec, kHidden, kNormed> shared_x(values + token * kHidden, norm_weight);
    float acc[2 * kRows] = {};
    gemv<Config, kHidden / SharedGateReader::kVec>(
        acc, shared_x,
        [&](int vec) {
          return load_gate_up<SharedGateReader, SharedUpReader, kRows>(shared.gate, shared.up, slot - kTopK, first_row,
                                                                       vec);
        },
        [&] {
          pdl_wait_and_launch();
          shared_x.fetch();
          shared_x.commit();
        });
    return finish(shared_x, acc, 0.0f, 0.0f);
  }

  pdl_wait_and_launch();
  x.fetch();
  routes.find(slots, token, slot);
  x.commit();
  const int expert = slots.expert[slot];
  if (!routed(expert)) {
    if (stores) intermediate[assignment * kIntermediate + row] = 0.0f;
    return;
  }

  if (kOffloaded && blockIdx.y == 0 && threadIdx.x == 0) table.count(expert);
  const Projection &expert_gate = Located{gate, table}.of(expert), &expert_up = Located{up, table}.of(expert);
  float acc[2 * kRows] = {}, gate_bias = 0.0f, up_bias = 0.0f;
  gemv<Config, kHidden / kVec>(
      acc, x,
      [&](int vec) {
        return load_gate_up<GateReader, UpReader, kRows>(expert_gate, expert_up, expert, first_row, vec);
      },
      [&] {
        if (stores) gate_bias = gate.bias.at(expert, row), up_bias = up.bias.at(expert, row);
      });
  finish(x, acc, gate_bias, up_bias);
}
