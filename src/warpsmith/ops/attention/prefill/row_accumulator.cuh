// The online softmax and the output of 16 rows, in one warp's registers. It works in base 2, one KV tile at a time.
//
// S and O lie as `mma` and wgmma both leave their accumulators: of each eight columns a lane has two, in two rows. Two
// such groups of S are already laid out as the A operand of P @ V, so probabilities never leave their lane.
#pragma once

#include "exp2.cuh"
#include "smem_tile.cuh"

namespace ws {

constexpr int kPolynomial = POLYNOMIAL;  // how many of every 16 exponentials use `polynomial_exp2`
// If this is not 0, O is rescaled only once row_max has grown by so much.
constexpr int kRescaleThreshold = RESCALE_THRESHOLD;

// `Prob` is the operand type of P @ V, and `kColumns` the value columns with their padding.
template <class Prob, int kColumns>
class RowAccumulator {
 public:
  static constexpr int kSteps = kBlockN / kMmaK<Prob>;
  using Scores = float[kBlockN / 2];
  using Probs = uint32[kSteps][4];

  float output[kColumns / 2];

  // Starts on M tile `index` of the work tile. `scale` includes log2(e). The maximum is taken before scaling, and a
  // negative factor would make it the minimum, so such a row gives NaN.
  WS_DEVICE void init(const AttentionParams& params, const WorkTile& work, int index, float scale) {
    first_row_ = index * kMmaM + lane_index() / 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      constexpr float kTiny = 1e-30f;  // zero would make NaN of a masked score
      const float factor = scale * params.q_scale[work.head(row(half))] * params.k_scale[work.kv_head];
      scale_[half] = factor >= 0.0f ? fmaxf(factor, kTiny) : as_float(0x7fffffff);
      row_max_[half] = kInitialMax;
      row_sum_[half] = 0.0f;
    }
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) output[i] = 0.0f;
  }

  // Keys that a row does not see score minus infinity, whatever they hold.
  WS_DEVICE void mask(const AttentionParams& params, const WorkTile& work, int first_key, Scores& scores) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Range visible = work.visible_keys(params, row(half));
      const int lane_key = first_key + lane_index() % 4 * 2;
      const Range columns{visible.start - lane_key, ws::max(visible.stop, 0) - lane_key};
#pragma unroll
      for (int i = 0; i < kBlockN / 4; ++i) {
        if (!columns.contains(i / 2 * 8 + i % 2)) scores[at(half, i)] = -infinity();
      }
    }
  }

  // S = exp2(S - row_max), after raising row_max and row_sum. It leaves O to `rescale`, since a wgmma may still be
  // adding to that.
  WS_DEVICE void exponentiate(Scores& scores) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float tile_max = reduce(scores, half, [](float a, float b) { return fmaxf(a, b); });
      tile_max = fmaxf(tile_max, shuffle_xor(tile_max, 1));
      tile_max = fmaxf(tile_max, shuffle_xor(tile_max, 2)) * scale_[half];
      const float row_max =
          tile_max > (kMaxGrowth ? row_max_[half] + kMaxGrowth : row_max_[half]) ? tile_max : row_max_[half];
      rescale_[half] = fast_exp2(row_max_[half] - row_max);
      row_max_[half] = row_max;
    }
#pragma unroll
    for (int i = 0; i < kBlockN / 2; ++i) {
      scores[i] = mixed_exp2<kPolynomial>(fmaf(scores[i], scale_[i / 2 % 2], kProbExponent - row_max_[i / 2 % 2]), i);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      row_sum_[half] =
          fmaf(row_sum_[half], rescale_[half], reduce(scores, half, [](float a, float b) { return a + b; }));
    }
  }

  WS_DEVICE void rescale() {
    if (kRescaleThreshold && !warp_max(uint32{rescale_[0] != 1.0f || rescale_[1] != 1.0f})) return;
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) output[i] *= rescale_[i / 2 % 2];
  }

  // Rounds P to the operand type. In FP8 a word holds four keys, so each 16 keys are in the order 0 1 8 9, 2 3 10 11
  // and so on, which the values must match.
  WS_DEVICE static void round(const Scores& scores, Probs& probs) {
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      if constexpr (kFp8) {
        const float* four = scores + i / 2 * 8 + i % 2 * 2;
        probs[i / 4][i % 4] = pack_e4m3(four[0], four[1]) | pack_e4m3(four[4], four[5]) << 16;
      } else {
        probs[i / 4][i % 4] = pack<Prob>(scores[2 * i], scores[2 * i + 1]);
      }
    }
  }

  // Stores O / row_sum, after adding the sink to row_sum. A row that saw no key gives zeros.
  WS_DEVICE void store(const AttentionParams& params, const WorkTile& work) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sink = params.sinks ? params.sinks[work.head(row(half))] * kLog2E : -infinity();
      const float row_max = fmaxf(row_max_[half], sink), share = fast_exp2(row_max_[half] - row_max - kProbExponent);
      const float row_sum = fmaf(warp_sum<4>(row_sum_[half]), share, fast_exp2(sink - row_max));
      const float factor = row_sum == 0.0f ? 0.0f : share * fast_reciprocal(row_sum) * params.v_scale[work.kv_head];
      uint64 fours[kGroups];
#pragma unroll
      for (int group = 0; group < kGroups; ++group) fours[group] = four_neighbours(half, group, factor);
      if (row(half) >= work.rows) continue;

      const int member = lane_index() % 4, column = 4 * (kFp8 ? member : member % 2 * 2 + member / 2);
      uint64* destination =
          reinterpret_cast<uint64*>(work.row_in(params.output, row(half)) + work.first_column() + column);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        if (16 * group + column < kBlockDimV) destination[4 * group] = fours[group];
      }
      if (params.lse.data && member == 0)
        *work.row_in(params.lse, row(half)) = (row_max + fast_log2(row_sum)) * (1.0f / kLog2E);
    }
  }

 private:
  static constexpr bool kFp8 = kSame<Prob, e4m3>;
  static constexpr int kGroups = ceil_div(kBlockDimV, 16);
  static constexpr float kInitialMax = -3e38f;  // finite, so that a masked score less row_max is not NaN
  // FP8 has few exponents, so its probabilities are scaled by 2^8. That leaves no room for a rescale threshold.
  static constexpr float kProbExponent = kFp8 ? 8.0f : 0.0f, kMaxGrowth = kFp8 ? 0.0f : kRescaleThreshold;

  WS_DEVICE int row(int half) const { return first_row_ + 8 * half; }

  // The index in an accumulator fragment of this lane's value `i` in one of its two rows.
  WS_DEVICE static constexpr int at(int half, int i) { return i / 2 * 4 + half * 2 + i % 2; }

  // Reduces this lane's scores in one row. It uses two chains, so that neither waits for its previous result.
  template <class Join>
  WS_DEVICE static float reduce(const Scores& scores, int half, Join join) {
    float chains[2] = {scores[at(half, 0)], scores[at(half, 1)]};
#pragma unroll
    for (int i = 2; i < kBlockN / 4; ++i) chains[i % 2] = join(chains[i % 2], scores[at(half, i)]);
    return join(chains[0], chains[1]);
  }

  // Four adjacent outputs of each 16 columns, so that a row's four lanes fill a 32-byte sector. In FP8 a lane has them
  // already, as the values come with their even columns first. Otherwise it swaps two with the next lane.
  WS_DEVICE uint64 four_neighbours(int half, int group, float factor) const {
    const auto pair = [&](int a, int b) {
      return pack<Output>(output[at(half, 4 * group + a)] * factor, output[at(half, 4 * group + b)] * factor);
    };
    if (kFp8) return uint64{pair(1, 3)} << 32 | pair(0, 2);
    const bool odd = lane_index() % 2;
    const uint32 front = pair(0, 1), back = pair(2, 3), other = shuffle_xor(odd ? front : back, 1);
    return uint64{odd ? back : other} << 32 | (odd ? other : front);
  }

  int first_row_;
  float scale_[2], row_max_[2], rescale_[2];
  float row_sum_[2];  // over this lane's keys only
};

}  // namespace ws
