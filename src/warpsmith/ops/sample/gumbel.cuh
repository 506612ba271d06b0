// Sampling by the Gumbel-max trick: add Gumbel noise to each token's score, and the largest sum among any set of tokens
// is a fair draw from their softmax. The noise is a hash of (seed, position, token), so whoever needs it computes it
// again, and it does not depend on the batch.
#pragma once

#include "device.cuh"

namespace ws {

// One row's settings, as `Sampling.packed` lays them out.
struct alignas(16) Settings {
  float temperature;  // 0 is greedy
  float top_p;        // 1 is off
  float log_min_p;    // minus infinity is off
  float penalty;      // 1 is off
  uint64 seed;
  int64 top_k;  // 0 is off
  float presence;
  float frequency;

  WS_DEVICE bool counted() const { return presence != 0.0f || frequency != 0.0f; }
  WS_DEVICE bool greedy() const { return temperature == 0.0f; }
  WS_DEVICE bool filtered() const { return !greedy() && (top_k > 0 || top_p < 1.0f || log_min_p > -infinity()); }
};

// A group is the tokens that a warp holds at once. A lane keeps its share as one `uint128` of sort keys.
constexpr int kLaneTokens = 4;
constexpr int kGroupTokens = kLaneTokens * kWarp;
WS_DEVICE int token_of(int group, int slot) { return group * kGroupTokens + slot * kWarp + lane_index(); }

// What a row draws if its logits are NaN, infinite or all zero. Their bits, less the sign, sort as the magnitudes do,
// with NaN above infinity, so the row's largest tells all three.
constexpr int kNoToken = -1;
WS_DEVICE uint32 magnitude(float logit) { return as_bits(logit) & 0x7fffffffu; }
WS_DEVICE bool is_usable(uint32 largest) { return largest > 0 && largest < magnitude(infinity()); }

// The sequences of a batch, each at its last token: `Rows` in settings.py, and how often each has drawn each token.
struct Rows {
  int *tokens, *positions;
  const Settings* settings;
  uint32* seen;  // a bit a token, in whole groups
  int* counts;

  // With kNoToken it becomes a padding row, which a step that is already queued skips.
  WS_DEVICE void advance(int64 row, int token, int position, const Settings& own, int vocabulary) const {
    tokens[row] = token;
    positions[row] = token == kNoToken ? -1 : position;
    if (token == kNoToken) return;
    if (own.penalty != 1.0f)
      seen[row * ceil_div(vocabulary, kGroupTokens) * kLaneTokens + token / 32] |= 1u << token % 32;
    if (own.counted()) ++counts[row * vocabulary + token];
  }
};

// Scores are kept finite, NaN counting as the lowest, so that no difference of two is NaN.
constexpr float kLargest = 0x1.fffffep127f;
WS_DEVICE float bounded(float score) { return fminf(fmaxf(score, -kLargest), kLargest); }

struct Candidate {
  uint32 result;  // the sort key of its score plus noise; 0 for nobody
  uint32 token;

  // Ties go to the lower token.
  WS_DEVICE bool beats(Candidate other) const {
    return result > other.result || (result == other.result && token < other.token);
  }
  WS_DEVICE void challenge(Candidate other) {
    if (other.beats(*this)) *this = other;
  }
};

WS_DEVICE Candidate warp_winner(Candidate candidate) {
  const uint32 best = warp_max(candidate.result);
  return {best, ~warp_max(candidate.result == best ? ~candidate.token : 0u)};
}

struct alignas(16) Summary {
  uint32 top;  // the sort key of the group's highest score
  float mass;  // the sum of exp(score - highest score)
  Candidate winner;
};

WS_DEVICE float relative_mass(uint32 key, uint32 top) { return fast_exp(from_sort_key(key) - from_sort_key(top)); }

// Output number `index` of the SplitMix64 generator.
WS_DEVICE uint64 split_mix(uint64 seed, uint64 index) {
  uint64 bits = seed + (index + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// `stream` is split_mix(seed, position).
WS_DEVICE Candidate perturb(uint64 stream, int token, uint32 key) {
  constexpr float kLn2 = 1.0f / kLog2E;
  const float u = (static_cast<uint32>(split_mix(stream, token) >> 32) + 0.5f) * 0x1p-32f;
  // -log(1 - u). Winners have a tiny u, where the hardware's logarithm has no correct digits left.
  const float wait = u < 1.0f / 32 ? u * (1.0f + u * (1.0f / 2 + u * (1.0f / 3 + u / 4)))
                                   : -kLn2 * fast_log2(fmaxf(1.0f - u, 0x1p-33f));
  return {sort_key(from_sort_key(key) - kLn2 * fast_log2(wait)), static_cast<uint32>(token)};
}

}  // namespace ws
