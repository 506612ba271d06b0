// For many tokens, what comes before a hyper-connection's two linear layers: n = norm(values + gates * update), and
// each stream's part of inject @ n. A block owns one stream of one token.
#include "ops/hyper/hyper.cuh"
#include "ops/thread_group.cuh"

using namespace ws;

using Stream = NormedStream<1>;

extern "C" __global__ void __launch_bounds__(Stream::kThreads)
    hyper_norm(Streams streams, const float* norm_weight, const Element* inject, Element* normed, float* sums) {
  const int token = blockIdx.x, stream = blockIdx.y;
  Stream prologue(norm_weight, stream);
  pdl_wait_and_launch();

  float dots[kStreams] = {};
  prologue.run(
      streams, token, gridDim.x, true, normed, [] {},
      [&](int, int column, Quad n) {
#pragma unroll
        for (int row = 0; row < kInjects * kStreams; ++row) {
          const Quad weights = Quad::load(inject + (row * kStreams + stream) * kHidden + column);
#pragma unroll
          for (int i = 0; i < 4; ++i) dots[row] = fmaf(weights[i], n[i], dots[row]);
        }
      });
  if constexpr (kInjects) {
    const float sum = ThreadGroup<Stream::kThreads, Stream::kThreads>::sum(dots);
    if (threadIdx.x < kStreams) sums[(int64{token} * kStreams + stream) * kStreams + threadIdx.x] = sum;
  }
}
