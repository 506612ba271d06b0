// y[token][head] = W[head] x[token][head] by the GEMV. The grid is blocks of rows, by heads, by tokens. The weights are
// in flight before the previous kernel has produced x.
#include "ops/gemm/gemv.cuh"

using namespace ws;

using Config = GemvConfig<ROWS, WARPS_PER_ROW, WARPS, LOADS_IN_FLIGHT, SMEM_INPUT, GROUPS_PER_WARP>;
using Group = Config::Group;
using Element = ELEMENT;
using Reader = READER;
constexpr int kN = N, kK = K, kRows = Config::kRows;

struct Heads {
  Element* values;
  int64 token_stride, head_stride;

  WS_DEVICE Element* own() const { return values + blockIdx.z * token_stride + blockIdx.y * head_stride; }
};

extern "C" __global__ void __launch_bounds__(Config::kThreads) gemv_heads(Heads input, Matrix weights, Heads y) {
  const int first_row = blockIdx.x * Config::kBlockRows + Group::index() * kRows, row = first_row + Group::lane();
  Config::Input<Element, Reader::kVec, kK> x(input.own(), nullptr);

  float acc[kRows] = {};
  gemv<Config, kK / Reader::kVec>(
      acc, x, [&](int vec) { return Rows<Reader, kRows>::load<kN>(weights, blockIdx.y, first_row, vec); },
      [&] {
        pdl_wait_and_launch();
        x.fetch();
        x.commit();
      });
  const float total = Group::sum(acc);
  if (Group::lane() < kRows && row < kN) y.own()[row] = from_float<Element>(total);
}
