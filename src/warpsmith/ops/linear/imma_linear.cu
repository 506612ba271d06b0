// y = residual + scale * (norm(x) W^T + bias) for a few tokens, by IMMA. A block owns some outputs of every token, and
// quantises x for itself. Its first weights are in flight before the previous kernel has produced x.
//
// A stack may have a few rows of plain floats too, such as DeltaNet's rates. Those take the GEMV, with blocks for each
// token.
#include "ops/gemm/imma.cuh"
#include "ops/linear/gemv.cuh"

using Config = ImmaConfig<TOKENS, WARPS_PER_ROW, WARPS, PASSES, LOADS_IN_FLIGHT>;
using PlainConfig = GemvConfig<PLAIN_ROWS, WARPS, WARPS, 1, kNormed, 1>;
constexpr int kTokens = Config::kTokens;

template <class Part>
WS_DEVICE void imma_block(const Input& input, int tokens, const Matrix& matrix, int block, int rows_above,
                          const Epilogue& epilogue) {
  auto& shared = ImmaStorage<Config, kK>::get<SHARED_BYTES>();
  const int first_row = block * Config::kBlockRows, row = rows_above + first_row + threadIdx.x;
  const bool stores = threadIdx.x < ws::min(Config::kBlockRows, Part::kN - first_row);
  const auto within = [&](int token) { return ws::min(token, tokens - 1); };  // spare tokens repeat the last

  auto mainloop = start_imma<Config, typename Part::Reader, Part::kN, kK>(matrix, first_row);
  if (kNormed && threadIdx.x == 0) prefetch(input.norm_weight, kK * sizeof(float));
  const float offset = stores ? epilogue.bias.at(0, row) : 0.0f;
  if (kStaticWeights) pdl_wait_and_launch();

  float bases[kTokens];
#pragma unroll
  for (int token = 0; token < kTokens; ++token)
    bases[token] = stores ? epilogue.y.base(within(token) * Weight::kN + row) : 0.0f;
  shared.x.template fill<kNormed>([&](int token) { return input.values + within(token) * kK; }, input.norm_weight);
  mainloop.run(shared);
  sync_block();

#pragma unroll
  for (int token = 0; token < kTokens; ++token) {
    if (!stores || token >= tokens) break;
    const float total = shared.sum(token, threadIdx.x) * shared.x.template inverse_rms<kNormed>(token, input.epsilon);
    epilogue.y.store(token * Weight::kN + row, bases[token], epilogue.scale, total + offset);
  }
}

extern "C" __global__ void __launch_bounds__(Config::kThreads, MIN_BLOCKS_PER_SM)
    imma_linear(const In* x, const float* norm_weight, float epsilon, int tokens, Stack weight, Bias<Element> bias,
                Output<Out> y, float scale, FoldedRouter router) {
  if (scored_experts<Config::kThreads>(router, y.residual, x)) return;
  wait_for_weights(weight, Config::kThreads);
  const Input input{x, norm_weight, epsilon};
  Weight::visit(weight.part, blockIdx.x - kRouterBlocks, [&]<class Part>(Part, Matrix matrix, int block, int above) {
    if constexpr (requires { Part::Reader::kSpan; }) {
      imma_block<Part>(input, tokens, matrix, block, above, {bias, y, scale});
    } else if (block % kTokens < tokens) {
      gemv_block<PlainConfig, Part>(input, block % kTokens, matrix, block / kTokens, above, {bias, y, scale});
    } else if (kStaticWeights) {
      pdl_wait_and_launch();
    }
  });
}
