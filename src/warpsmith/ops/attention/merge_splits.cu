// Joins the splits of decode attention, where they do not do it themselves. A thread owns one cell of the output, so
// the whole GPU shares the work, and no counter has to start at zero.
#include "block.cuh"

using namespace ws;

constexpr int kThreads = THREADS;
constexpr int kSplitsAtOnce = 16;  // merged in one round trip

// The grid is that of `decode_attention`, but for its last dimension. `counts` has the splits that each block used:
// a single one has stored the output already.
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    merge_splits(const Result* partials, const uint32* counts, int max_splits, Element* output, float* log_sums) {
  pdl_wait_and_launch();
  const int cell = blockIdx.z * kThreads + threadIdx.x, splits = counts[block::index()];
  const int head = Result::head(cell), column = Result::column(cell);
  if (splits == 1 || head >= block::heads() || column >= kValueWidth) return;
  const Cell merged = merge<kSplitsAtOnce>(partials + block::index() * max_splits, splits, cell);
  store_finished(merged, cell, output + (block::first_row() + head) * kValueWidth + column, log_sums);
}
