// One token's activations, as a warp product reads them: a run a lane, in FP32.
//
// Construct it before `pdl_wait_and_launch`. After that, `fetch` starts the loads, `commit`, which is a barrier,
// finishes them, and `run` may be called.
#pragma once

#include "formats/reader.cuh"

namespace ws {

// Straight from memory: best where no two warps of a block read the same run, and runs are short.
template <class Stored, int kRun>
struct DirectInput {
  const Stored* values;

  WS_DEVICE DirectInput(const Stored* values, const float*) : values(values) {}
  WS_DEVICE void fetch() {}
  WS_DEVICE void commit() { sync_block(); }
  WS_DEVICE float factor(float) const { return 1.0f; }

  WS_DEVICE Activations<kRun> run(int index) const {
    const auto stored = Vector<Stored, kRun>::load(values + index * kRun);
    Activations<kRun> x;
#pragma unroll
    for (int i = 0; i < kRun; ++i) x.value[i] = stored[i];
    x.add_up();
    return x;
  }
};

// Through shared memory, transposed so that lanes read their runs' i-th pieces from consecutive banks.
// With `kNormed` they are RMS-normalised on the way: the gain applies to each value here, and the division,
// which is the same for all, to the finished sums as `factor`.
template <class Stored, int kRun, int kWidth, int kThreads, bool kNormed>
struct StagedInput {
  static constexpr int kShare = 8;  // consecutive values that a thread moves
  static constexpr int kSteps = ceil_div(kWidth, kShare* kThreads);
  static constexpr int kPieces = kRun / 4;
  static constexpr int kStride = ceil_div(kWidth / kRun, 8) * 8 + 8 / kPieces;  // spreads the writers too

  // For packed weights the block adds up the runs once, in place of every lane, if it surely has the room.
  static constexpr bool kStagesSums = kRun > kSummed&& kWidth <= 4096;

  struct Shared {
    uint128 piece[kPieces][kStride];
    float sums[kStagesSums ? kWidth / kSummed : 1];
    float squares[kThreads / kWarp];
  };

  const Stored* values;
  Vector<Stored, kShare> fetched[kSteps];
  Vector<float, kShare> gains[kSteps];

  WS_DEVICE StagedInput(const Stored* values, const float* gain) : values(values) {
    if constexpr (kNormed) load_shares(gain, gains);
  }

  WS_DEVICE void fetch() { load_shares(values, fetched); }

  WS_DEVICE void commit() {
    float squares = 0.0f;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (!kStagesSums && !within(step)) continue;
      float x[kShare];
#pragma unroll
      for (int i = 0; i < kShare; ++i) {
        x[i] = within(step) ? fetched[step][i] : 0.0f;
        if constexpr (kNormed) squares = fmaf(x[i], x[i], squares), x[i] *= gains[step][i];
      }
      if constexpr (kStagesSums) {
        const float sum = warp_sum<kSummed / kShare>(x[0] + x[1] + (x[2] + x[3]) + (x[4] + x[5] + (x[6] + x[7])));
        if (!within(step)) continue;
        if (column(step) % kSummed == 0) shared().sums[column(step) / kSummed] = sum;
      }
      const auto share = Vector<float, kShare>::of(x);
#pragma unroll
      for (int i = 0; i < share.kPieces; ++i) {
        shared().piece[column(step) % kRun / 4 + i][column(step) / kRun] = share.piece[i];
      }
    }
    if constexpr (kNormed) {
      squares = warp_sum(squares);
      if (lane_index() == 0) shared().squares[warp_index()] = squares;
    }
    sync_block();
  }

  WS_DEVICE float factor(float epsilon) const {
    if constexpr (!kNormed) return 1.0f;
    float squares = 0.0f;
#pragma unroll
    for (int warp = 0; warp < kThreads / kWarp; ++warp) squares += shared().squares[warp];
    return fast_rsqrt(squares * (1.0f / kWidth) + epsilon);
  }

  WS_DEVICE Activations<kRun> run(int index) const {
    Activations<kRun> x;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const uint128 piece = shared().piece[i][index];
#pragma unroll
      for (int j = 0; j < 4; ++j) x.value[4 * i + j] = as_float(piece.word[j]);
    }
    if constexpr (kStagesSums) {
#pragma unroll
      for (int i = 0; i < x.kSums; ++i) x.sum[i] = shared().sums[index * x.kSums + i];
    } else {
      x.add_up();
    }
    return x;
  }

 private:
  WS_DEVICE static Shared& shared() {
    __shared__ Shared storage;
    return storage;
  }

  WS_DEVICE static uint32 column(int step) { return (step * kThreads + threadIdx.x) * kShare; }
  WS_DEVICE static bool within(int step) { return (step + 1) * kThreads * kShare <= kWidth || column(step) < kWidth; }

  template <class Type>
  WS_DEVICE static void load_shares(const Type* source, Vector<Type, kShare> (&shares)[kSteps]) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      shares[step] = Vector<Type, kShare>::load(source + (within(step) ? column(step) : 0));
    }
  }
};

}  // namespace ws
