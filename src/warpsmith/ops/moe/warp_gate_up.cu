// Warp decode, first half: inner[pair][i] = activate(gate_i . x, up_i . x), kept in FP32.
//
// A team of warps owns a few inner values of one (token, slot) pair, and streams their gate and up rows.
// Pairs vary fastest over the grid, so two tokens that chose the same expert read it together and meet in L2.
#include "ops/moe/layer.cuh"
#include "ops/warp_product.cuh"

using GateReader = GATE_READER;
using UpReader = UP_READER;
using In = INPUT;  // of x
constexpr bool kNormed = NORMED;
constexpr Activation kActivation = Activation::ACTIVATION;

extern "C" __global__ void __launch_bounds__(kThreads)
    warp_gate_up(Input<In, kHidden, kNormed> x, float epsilon, Routes routes, Matrix gate, Matrix up,
                 Bias<Element> gate_bias, Bias<Element> up_bias, float alpha, float limit, float* inner) {
  using Team = ws::Team<kWarps, kTeam>;
  const int pair = blockIdx.x, token = pair / kTopK, slot = pair % kTopK;
  const int first_row = (blockIdx.y * Team::kPerBlock + Team::index()) * kRows;
  const int row = first_row + Team::lane();
  const bool stores = Team::lane() < kRows && row < kInner;
  x.values += token * kHidden;

  wait_for_inputs();
  const int expert = shuffle(routes.experts(token, slot + 1), slot);
  if (expert == kNoExpert) {
    if (stores) inner[pair * kInner + row] = 0.0f;
    return;
  }

  float sums[2 * kRows + kNormed] = {};
  walk_runs<Team, kHidden / GateReader::kRun, kDepth>(
      [&](int run) { return load_gate_up<GateReader, UpReader, kRows>(gate, up, expert, first_row, run); },
      [] {}, [&](const auto& rows, int run, float share) { x.multiply(rows, run, share, sums); });

  const float gate_sum = x.normalise<2 * kRows>(Team::sum(sums), epsilon);
  const float up_sum = shuffle(gate_sum, (lane_index() + kRows) % kWarp);
  if (stores) {
    inner[pair * kInner + row] = activate<kActivation>(gate_sum + gate_bias.at(expert, row),
                                                       up_sum + up_bias.at(expert, row), alpha, limit);
  }
}
