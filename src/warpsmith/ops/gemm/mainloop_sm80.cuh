// The GEMM's multistage mainloop on `mma.sync`, for any NVIDIA GPU from Ampere on. Every thread loads, and a warp owns
// 32 rows of 32 columns in each half of the tile.
#pragma once

namespace ws::gemm {

// Loads 16 rows of M or N, from `first` on, by 16 K elements, as four 8 x 8 matrices. The row-wise order is that of
// `mma`'s operand A, and the other order makes two of its B.
template <bool kMnMajor, bool kRowWise, int kLines>
WS_DEVICE void load_16x16(uint32 (&matrices)[4], const SwizzledAtom<kLines>& atom, int first, int step) {
  const int matrix = lane_index() / 8, line = lane_index() % 8;
  const int index = first + (kRowWise ? matrix % 2 : matrix / 2) * 8;
  const int k = step * kMmaK + (kRowWise ? matrix / 2 : matrix % 2) * 8;
  ldmatrix<kMnMajor>(matrices, kMnMajor ? atom.chunk(index / kBlockK * kBlockK + k + line, index % kBlockK / 8)
                                        : atom.chunk(index + line, k / 8));
}

template <class Problem>
WS_DEVICE void run_gemm(const Problem& problem) {
  constexpr int kMmaTilesM = kWarpRows / 16, kHalf = kWarpColumns / 2;
  Stage* stages = static_cast<Stage*>(dynamic_shared());
  const int row = warp_index() % (kBlockM / kWarpRows) * kWarpRows,
            column = warp_index() / (kBlockM / kWarpRows) * kHalf;
  pdl_wait_and_launch();

  TileIterator<Problem> iterator(problem);
  PipelineState write_state, read_state;
  const auto fill = [&] {
    if (iterator.more()) iterator.take().store(stages[write_state.stage].a.chunks, write_state);
    cp_async_commit();
    write_state.advance();
  };
#pragma unroll 1
  for (int i = 1; i < kStages; ++i) fill();

  for (int index = blockIdx.x, tiles = problem.tiles(); index < tiles; index += gridDim.x) {
    const Tile tile = problem.tile(index);
    float acc[kMmaTilesM][kHalf] = {};
#pragma unroll 1
    for (int k_tile = 0; k_tile < tile.k_tiles; ++k_tile, read_state.advance()) {
      cp_async_wait<kStages - 2>();
      sync_block();  // this stage is full, and no warp still reads the one before it
      fill();
      if (row >= tile.rows) continue;
      const Stage& stage = stages[read_state.stage];
#pragma unroll
      for (int step = 0; step < kBlockK / kMmaK; ++step) {
        uint32 a[kMmaTilesM][4], b[4];
#pragma unroll
        for (int m = 0; m < kMmaTilesM; ++m) load_16x16<Problem::kMnMajorA, true>(a[m], stage.a, row + 16 * m, step);
#pragma unroll
        for (int n = 0; n < kWarpColumns; n += 16) {
          load_16x16<Problem::kMnMajorB, false>(b, stage.b, n / kHalf * kBlockN / 2 + column + n % kHalf, step);
#pragma unroll
          for (int i = 0; i < 2 * kMmaTilesM; ++i) {
            auto& four = reinterpret_cast<float (&)[4]>(acc[i / 2][n / 2 + i % 2 * 4]);
            mma<Element>(four, a[i / 2], {b[i % 2 * 2], b[i % 2 * 2 + 1]});
          }
        }
      }
    }
#pragma unroll
    for (int m = 0; m < kMmaTilesM; ++m) {
      if (row + 16 * m < tile.rows) run_epilogue(problem, tile, row + 16 * m, column, acc[m]);
    }
  }
}

}  // namespace ws::gemm
