// The matrix core on `mma`. Every thread loads, and a warp owns 32 rows of 32 columns in each half of the tile.
#pragma once

namespace ws::core {

// The four matrices of 16 rows or columns, from `first` on, and 16 terms. The row-wise order is that of `mma`'s a; the
// other makes two of its b.
template <bool kAcross, bool kRowWise, int kLines>
WS_DEVICE void load_square(uint32 (&square)[4], const SwizzledAtom<kLines>& panel, int first, int step) {
  const int matrix = lane_index() / 8, line = lane_index() % 8;
  const int index = first + (kRowWise ? matrix % 2 : matrix / 2) * 8;
  const int term = step * kStep + (kRowWise ? matrix / 2 : matrix % 2) * 8;
  ldmatrix<kAcross>(square, kAcross ? panel.piece(index / kSlice * kSlice + term + line, index % kSlice / 8)
                                    : panel.piece(index + line, term / 8));
}

template <class Job>
WS_DEVICE void run(const Job& job) {
  constexpr int kBands = kWarpRows / 16, kHalf = kWarpColumns / 2;
  Stage* stages = static_cast<Stage*>(dynamic_shared());
  const int row = warp_index() % (kRows / kWarpRows) * kWarpRows, column = warp_index() / (kRows / kWarpRows) * kHalf;
  pdl_wait_and_launch();

  Feed<Job> feed(job);
  Ring filling, reading;
  const auto fill = [&] {
    if (feed.more()) feed.take().put(stages[filling.stage].a.pieces, filling);
    cp_async_commit();
    filling.advance();
  };
#pragma unroll 1
  for (int i = 1; i < kStages; ++i) fill();

  for (int index = blockIdx.x, tiles = job.tiles(); index < tiles; index += gridDim.x) {
    const Tile tile = job.tile(index);
    float sums[kBands][kHalf] = {};
#pragma unroll 1
    for (int slice = 0; slice < tile.slices; ++slice, reading.advance()) {
      cp_async_wait<kStages - 2>();
      sync_block();  // this stage is full, and no warp still reads the one before it
      fill();
      if (row >= tile.rows) continue;
      const Stage& stage = stages[reading.stage];
#pragma unroll
      for (int step = 0; step < kSlice / kStep; ++step) {
        uint32 a[kBands][4], b[4];
#pragma unroll
        for (int band = 0; band < kBands; ++band)
          load_square<Job::kAcrossA, true>(a[band], stage.a, row + 16 * band, step);
#pragma unroll
        for (int own = 0; own < kWarpColumns; own += 16) {
          load_square<Job::kAcrossB, false>(b, stage.b, own / kHalf * kColumns / 2 + column + own % kHalf, step);
#pragma unroll
          for (int i = 0; i < 2 * kBands; ++i) {
            auto& four = reinterpret_cast<float (&)[4]>(sums[i / 2][own / 2 + i % 2 * 4]);
            mma<Element>(four, a[i / 2], {b[i % 2 * 2], b[i % 2 * 2 + 1]});
          }
        }
      }
    }
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      if (row + 16 * band < tile.rows) finish_rows(job, tile, row + 16 * band, column, sums[band]);
    }
  }
}

}  // namespace ws::core
