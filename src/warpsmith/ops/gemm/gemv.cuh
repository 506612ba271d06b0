// GEMV: a weight matrix times one vector, on the FP32 units.
//
// A group of lanes owns a few rows and splits their K dimension. Its lanes take consecutive vectors of a row, so its
// loads are contiguous. The group is a warp, or several warps (split-K) where the rows alone would not fill the GPU, or
// part of a warp where the rows are short.
#pragma once

#include "ops/gemm/weight_rows.cuh"
#include "ops/thread_group.cuh"

namespace ws {

// ---- The input: one token's activations, which each lane reads a vector at a time, in FP32
//
// Construct an input before `pdl_wait_and_launch`. After that, `fetch` starts its loads and `commit`, which is a
// barrier, finishes them. Then `vec` may be called.

// This input is read from global memory. It is best where vectors are short, and no two warps read the same one.
template <class Stored, int kVec>
struct GlobalInput {
  const Stored* values;

  WS_DEVICE GlobalInput(const Stored* values, const float*) : values(values) {}
  WS_DEVICE void fetch() {}
  WS_DEVICE void commit() { sync_block(); }
  WS_DEVICE float inverse_rms(float) const { return 1.0f; }

  WS_DEVICE Activations<kVec> vec(int index) const {
    const auto stored = Vector<Stored, kVec>::load(values + index * kVec);
    Activations<kVec> x;
#pragma unroll
    for (int i = 0; i < kVec; ++i) x.value[i] = stored[i];
    x.add_up();
    return x;
  }
};

// This input passes through shared memory, transposed so that lanes read their vectors' i-th chunks from consecutive
// banks. With kNormed it is RMS-normalised on the way: the norm's weight applies to each value here, and `inverse_rms`,
// which is the same for all, to the finished accumulators.
template <class Stored, int kVec, int kK, int kThreads, bool kNormed>
struct SmemInput {
  static constexpr int kPerThread = 8;  // consecutive values that a thread moves
  static constexpr int kSteps = ceil_div(kK, (kPerThread * kThreads));
  static constexpr int kChunks = kVec / 4;
  static constexpr int kStride = ceil_div(kK / kVec, 8) * 8 + 8 / kChunks;  // spreads the writers too

  // Quantised weights need the vectors' sums. The block computes them once for all lanes, if it surely has the room.
  static constexpr bool kSharesSums = (kVec > kSummed) && (kK <= 4096);

  struct SharedStorage {
    uint128 chunk[kChunks][kStride];
    float sums[kSharesSums ? kK / kSummed : 1];
    float squares[kThreads / kWarp];
  };

  const Stored* values;
  Vector<Stored, kPerThread> fetched[kSteps];
  Vector<float, kPerThread> norm_weights[kSteps];

  WS_DEVICE SmemInput(const Stored* values, const float* norm_weight) : values(values) {
    if constexpr (kNormed) load_parts(norm_weight, norm_weights);
  }

  WS_DEVICE void fetch() { load_parts(values, fetched); }

  WS_DEVICE void commit() {
    float squares = 0.0f;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (!kSharesSums && !within(step)) continue;
      float x[kPerThread];
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        x[i] = within(step) ? fetched[step][i] : 0.0f;
        if constexpr (kNormed) squares = fmaf(x[i], x[i], squares), x[i] *= norm_weights[step][i];
      }
      if constexpr (kSharesSums) {
        const float sum = warp_sum<kSummed / kPerThread>(x[0] + x[1] + (x[2] + x[3]) + (x[4] + x[5] + (x[6] + x[7])));
        if (!within(step)) continue;
        if (column(step) % kSummed == 0) shared().sums[column(step) / kSummed] = sum;
      }
      const auto part = Vector<float, kPerThread>::of(x);
#pragma unroll
      for (int i = 0; i < part.kChunks; ++i) {
        shared().chunk[column(step) % kVec / 4 + i][column(step) / kVec] = part.chunk[i];
      }
    }
    if constexpr (kNormed) {
      squares = warp_sum(squares);
      if (lane_index() == 0) shared().squares[warp_index()] = squares;
    }
    sync_block();
  }

  WS_DEVICE float inverse_rms(float epsilon) const {
    if constexpr (!kNormed) return 1.0f;
    float squares = 0.0f;
#pragma unroll
    for (int warp = 0; warp < kThreads / kWarp; ++warp) squares += shared().squares[warp];
    return fast_rsqrt(squares * (1.0f / kK) + epsilon);
  }

  WS_DEVICE Activations<kVec> vec(int index) const {
    Activations<kVec> x;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const uint128 chunk = shared().chunk[i][index];
#pragma unroll
      for (int j = 0; j < 4; ++j) x.value[4 * i + j] = as_float(chunk.word[j]);
    }
    if constexpr (kSharesSums) {
#pragma unroll
      for (int i = 0; i < x.kSums; ++i) x.sum[i] = shared().sums[index * x.kSums + i];
    } else {
      x.add_up();
    }
    return x;
  }

 private:
  WS_DEVICE static SharedStorage& shared() {
    __shared__ SharedStorage storage;
    return storage;
  }

  WS_DEVICE static uint32 column(int step) { return (step * kThreads + threadIdx.x) * kPerThread; }
  WS_DEVICE static bool within(int step) { return (step + 1) * kThreads * kPerThread <= kK || column(step) < kK; }

  template <class Type>
  WS_DEVICE static void load_parts(const Type* source, Vector<Type, kPerThread> (&parts)[kSteps]) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      parts[step] = Vector<Type, kPerThread>::load(source + (within(step) ? column(step) : 0));
    }
  }
};

// ---- The mainloop

template <bool kFirst, class First, class Second>
struct Either {
  using Type = First;
};
template <class First, class Second>
struct Either<false, First, Second> {
  using Type = Second;
};

// `GemvConfig` in config.py chooses these, and says what each is.
template <int kRows_, int kWarpsPerRow, int kWarps_, int kLoadsInFlight_, bool kSmemInput, int kGroupsPerWarp>
struct GemvConfig {
  static constexpr int kRows = kRows_, kWarps = kWarps_, kLoadsInFlight = kLoadsInFlight_;
  static constexpr int kThreads = kWarps * kWarp, kLanes = kWarpsPerRow * kWarp / kGroupsPerWarp;
  using Group = ThreadGroup<kThreads, kLanes>;
  static constexpr int kBlockRows = Group::kPerBlock * kRows;

  template <class Stored, int kVec, int kK, bool kNormed = false>
    requires(kSmemInput || !kNormed)
  using Input =
      typename Either<kSmemInput, SmemInput<Stored, kVec, kK, kThreads, kNormed>, GlobalInput<Stored, kVec>>::Type;
};

// acc[row] += this lane's part of sum over vec of coefficient(vec) * (load(vec)[row] . x.vec(vec)), for rows that are
// kVecs vectors long.
//
// kLoadsInFlight vectors are in flight, and each is replaced as soon as it is used, so that dequantising overlaps the
// loads. `ready()` is called after the first are issued, and must leave `x` committed. A lane past the end repeats the
// last vector with a coefficient of zero.
template <class Config, int kVecs, int kCount, class X, class Load, class Ready, class Coefficient>
WS_DEVICE void gemv(float (&acc)[kCount], const X& x, Load load, Ready ready, Coefficient coefficient) {
  using Weights = decltype(load(0));
  constexpr int kSteps = ceil_div(kVecs, Config::kLanes), kInFlight = ws::min(Config::kLoadsInFlight, kSteps);
  constexpr bool kEven = kVecs % Config::kLanes == 0;
  const auto unclamped = [](int step) { return step * Config::kLanes + Config::Group::lane(); };
  const auto vec = [&](int step) { return kEven ? unclamped(step) : ws::min(unclamped(step), kVecs - 1); };

  Weights in_flight[kInFlight];
#pragma unroll
  for (int step = 0; step < kInFlight; ++step) in_flight[step] = load(vec(step));
  keep_loads_above();
  ready();

#pragma unroll 1
  for (int first = 0; first < kSteps; first += kInFlight) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int step = first + i;
      if (kSteps % kInFlight && step >= kSteps) break;
      const auto values = x.vec(vec(step));
      const float times = coefficient(vec(step)) * (kEven || unclamped(step) < kVecs);
      in_flight[i].each([&](int row, const auto& weights) { acc[row] = fmaf(times, weights.dot(values), acc[row]); });
      if (step + kInFlight < kSteps) in_flight[i] = load(vec(step + kInFlight));
      if (kSteps > kInFlight || Weights::kVec > 8) keep_loads_above();
    }
  }
}

template <class Config, int kVecs, int kCount, class X, class Load, class Ready>
WS_DEVICE void gemv(float (&acc)[kCount], const X& x, Load load, Ready ready) {
  gemv<Config, kVecs>(acc, x, load, ready, [](int) { return 1.0f; });
}

}  // namespace ws
