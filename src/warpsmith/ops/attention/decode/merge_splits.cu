// Merges the splits of decode attention, where its last block does not. A thread owns one vector of the output, so the
// whole GPU shares the work, and no counter has to start at zero.
#include "block.cuh"

using namespace ws;

constexpr int kThreads = THREADS;
constexpr int kSplitsAtOnce = 16;  // loaded together

// The grid is that of `decode_attention`, but for its last dimension. `counts` has the number of splits that each block
// used. A block that used one has stored its output already.
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    merge_splits(const BlockPartial* partials, const uint32* counts, int max_splits, Element* output, float* lse) {
  pdl_wait_and_launch();
  const int index = blockIdx.z * kThreads + threadIdx.x, splits = counts[block::index()];
  const int head = BlockPartial::head(index), column = BlockPartial::column(index);
  if (splits == 1 || head >= block::heads() || column >= kHeadDimV) return;
  const PartialVec merged = merge<kSplitsAtOnce>(partials + block::index() * max_splits, splits, index);
  store_finished(merged, index, output + (block::first_row() + head) * kHeadDimV + column, lse);
}
