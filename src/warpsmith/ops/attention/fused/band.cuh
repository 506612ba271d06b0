// The running attention of 16 rows in a warp's registers: an online softmax in base 2, a tile of keys at a time.
//
// Scores and sums lie as `mma` and wgmma both leave them: of each eight columns a lane has two, in two rows. Two such
// groups of scores are already laid out as the first operand of the next product, so weights never leave their lane.
#pragma once

#include "ops/attention/exp2.cuh"
#include "slab.cuh"

namespace ws {

constexpr int kPolynomial = POLYNOMIAL;  // the sixteenths of the exponentials that it takes
constexpr int kSlack = SLACK;            // if not 0, sums are rescaled only when a score is this far over their peak

// `Weight` is the type of the second product, and `kColumns` the width of the values with their padding.
template <class Weight, int kColumns>
class Band {
 public:
  static constexpr int kSteps = kKeys / kStepTerms<Weight>;
  using Scores = float[kKeys / 2];
  using Weights = uint32[kSteps][4];

  float sums[kColumns / 2];

  // The band is number `index` of its work. `scale` includes log2(e). A peak is found before scaling, which a negative
  // factor would turn into the least score: such a row gives NaN.
  WS_DEVICE void start(const Call& call, const Work& work, int index, float scale) {
    first_row_ = index * kBandRows + lane_index() / 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      constexpr float kTiny = 1e-30f;  // zero would make NaN of a masked score
      const float factor = scale * call.q_scale[work.head(row(half))] * call.k_scale[work.cache_head];
      factor_[half] = factor >= 0.0f ? fmaxf(factor, kTiny) : as_float(0x7fffffff);
      peak_[half] = kNoPeak;
      total_[half] = 0.0f;
    }
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) sums[i] = 0.0f;
  }

  // Keys that a row does not see score minus infinity, whatever they hold.
  WS_DEVICE void mask(const Call& call, const Work& work, int first_key, Scores& scores) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Range seen = work.seen_by(call, row(half));
      const int own_key = first_key + lane_index() % 4 * 2;
      const Range columns{seen.start - own_key, ws::max(seen.stop, 0) - own_key};
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        if (!columns.holds(i / 2 * 8 + i % 2)) scores[at(half, i)] = -infinity();
      }
    }
  }

  // Turns scores into their exponentials, under a peak that may have risen. It leaves the sums to `rescale`, since a
  // product may still be adding to them.
  WS_DEVICE void exponentiate(Scores& scores) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float top = fold(scores, half, [](float a, float b) { return fmaxf(a, b); });
      top = fmaxf(top, shuffle_xor(top, 1));
      top = fmaxf(top, shuffle_xor(top, 2)) * factor_[half];
      const float peak = top > (kRise ? peak_[half] + kRise : peak_[half]) ? top : peak_[half];
      fade_[half] = fast_exp2(peak_[half] - peak);
      peak_[half] = peak;
    }
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      scores[i] = mixed_exp2<kPolynomial>(fmaf(scores[i], factor_[i / 2 % 2], kLift - peak_[i / 2 % 2]), i);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      total_[half] = fmaf(total_[half], fade_[half], fold(scores, half, [](float a, float b) { return a + b; }));
    }
  }

  WS_DEVICE void rescale() {
    if (kSlack && !warp_max(uint32{fade_[0] != 1.0f || fade_[1] != 1.0f})) return;
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) sums[i] *= fade_[i / 2 % 2];
  }

  // In FP8 a word is four terms, so of each 16 keys the order is 0 1 8 9, 2 3 10 11 and so on. The values must match.
  WS_DEVICE static void round(const Scores& scores, Weights& weights) {
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      if constexpr (kFp8) {
        const float* four = scores + i / 2 * 8 + i % 2 * 2;
        weights[i / 4][i % 4] = pack_e4m3(four[0], four[1]) | pack_e4m3(four[4], four[5]) << 16;
      } else {
        weights[i / 4][i % 4] = pack<Weight>(scores[2 * i], scores[2 * i + 1]);
      }
    }
  }

  // The sink joins here, once. A row that saw nothing gives zeros.
  WS_DEVICE void store(const Call& call, const Work& work) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sink = call.sinks ? call.sinks[work.head(row(half))] * kLog2E : -infinity();
      const float peak = fmaxf(peak_[half], sink), share = fast_exp2(peak_[half] - peak - kLift);
      const float total = fmaf(warp_sum<4>(total_[half]), share, fast_exp2(sink - peak));
      const float factor = total == 0.0f ? 0.0f : share * fast_reciprocal(total) * call.v_scale[work.cache_head];
      uint64 fours[kGroups];
#pragma unroll
      for (int group = 0; group < kGroups; ++group) fours[group] = four_neighbours(half, group, factor);
      if (row(half) >= work.rows) continue;

      const int member = lane_index() % 4, column = 4 * (kFp8 ? member : member % 2 * 2 + member / 2);
      uint64* output = reinterpret_cast<uint64*>(work.row_in(call.output, row(half)) + work.first_column() + column);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        if (16 * group + column < kValueWidth) output[4 * group] = fours[group];
      }
      if (call.lse.data && member == 0) *work.row_in(call.lse, row(half)) = (peak + fast_log2(total)) * (1.0f / kLog2E);
    }
  }

 private:
  static constexpr bool kFp8 = kSame<Weight, e4m3>;
  static constexpr int kGroups = ceil_div(kValueWidth, 16);
  static constexpr float kNoPeak = -3e38f;  // finite, so that a masked score less the peak is not NaN
  // FP8 has few exponents. Its weights are lifted to the top of them, which leaves no room for slack.
  static constexpr float kLift = kFp8 ? 8.0f : 0.0f, kRise = kFp8 ? 0.0f : kSlack;

  WS_DEVICE int row(int half) const { return first_row_ + 8 * half; }

  // The place of a lane's value number `i` of one of its rows.
  WS_DEVICE static constexpr int at(int half, int i) { return i / 2 * 4 + half * 2 + i % 2; }

  // In two chains, so that neither waits for its last result.
  template <class Join>
  WS_DEVICE static float fold(const Scores& scores, int half, Join join) {
    float chains[2] = {scores[at(half, 0)], scores[at(half, 1)]};
#pragma unroll
    for (int i = 2; i < kKeys / 4; ++i) chains[i % 2] = join(chains[i % 2], scores[at(half, i)]);
    return join(chains[0], chains[1]);
  }

  // A lane writes four neighbours of each 16 columns, so that a row's four lanes fill a sector. In FP8 it has them, as
  // the values come with their even columns first. Otherwise it swaps two with the next lane.
  WS_DEVICE uint64 four_neighbours(int half, int group, float factor) const {
    const auto pair = [&](int a, int b) {
      return pack<Output>(sums[at(half, 4 * group + a)] * factor, sums[at(half, 4 * group + b)] * factor);
    };
    if (kFp8) return uint64{pair(1, 3)} << 32 | pair(0, 2);
    const bool odd = lane_index() % 2;
    const uint32 front = pair(0, 1), back = pair(2, 3), other = shuffle_xor(odd ? front : back, 1);
    return uint64{odd ? back : other} << 32 | (odd ? other : front);
  }

  int first_row_;
  float factor_[2], peak_[2], fade_[2];
  float total_[2];  // over this lane's keys only
};

}  // namespace ws
