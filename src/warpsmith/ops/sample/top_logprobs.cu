// Log-probabilities, from the logits as the model gave them. A block owns one row. Its warps share out the groups
// and leave each one's best token and mass. One warp then lists the likeliest tokens: it takes the best of the
// groups' bests, and reads that one group again for its next best.
#include "gumbel.cuh"

using namespace ws;

constexpr int kVocabulary = VOCABULARY;
constexpr int kAlternatives = ALTERNATIVES;
constexpr int kWarps = WARPS;
constexpr int kGroups = (kVocabulary + kGroupTokens - 1) / kGroupTokens;

// A lane's share of one group. Past the end of the vocabulary it holds nobody.
struct Share {
  Candidate runners[kLaneTokens];

  WS_DEVICE Share(const float* logits, int group) {
#pragma unroll
    for (int slot = 0; slot < kLaneTokens; ++slot) {
      const int token = token_of(group, slot);
      const uint32 key = sort_key(bounded(logits[ws::min(token, kVocabulary - 1)]));
      runners[slot] = {token < kVocabulary ? key : 0u, static_cast<uint32>(token)};
    }
  }

  // The group's best among the tokens that `leader` beats.
  WS_DEVICE Candidate best_behind(Candidate leader) const {
    Candidate best = {};
#pragma unroll
    for (const Candidate candidate : runners) {
      if (leader.beats(candidate)) best.challenge(candidate);
    }
    return warp_winner(best);
  }

  WS_DEVICE float mass(uint32 top) const {
    float sum = 0.0f;
#pragma unroll
    for (const Candidate candidate : runners) sum += candidate.result ? relative_mass(candidate.result, top) : 0.0f;
    return warp_sum(sum);
  }
};

extern "C" __global__ void __launch_bounds__(kWarps* kWarp) top_logprobs(const float* logits,  // [rows, vocabulary]
                                                                         const int* drawn,     // [rows]
                                                                         float* logprobs,  // [rows, 1 + alternatives]
                                                                         int* tokens) {    // [rows, alternatives]
  __shared__ Candidate bests[kGroups];
  __shared__ float masses[kGroups];
  const int64 row = blockIdx.x;
  logits += row * kVocabulary;
  logprobs += row * (1 + kAlternatives);
  tokens += row * kAlternatives;
  pdl_wait_and_launch();

  for (int group = warp_index(); group < kGroups; group += kWarps) {
    const Share share(logits, group);
    const Candidate best = share.best_behind({~0u, 0});
    const float mass = share.mass(best.result);
    if (lane_index() == 0) bests[group] = best, masses[group] = mass;
  }
  sync_block();
  if (warp_index() > 0) return;

  // From here on a group's entries belong to one lane, so there is nothing to synchronise.
  const auto best_left = [&] {
    Candidate best = {};
    for (int group = lane_index(); group < kGroups; group += kWarp) best.challenge(bests[group]);
    return warp_winner(best);
  };
  const uint32 top = best_left().result;
  float mass = 0.0f;
  for (int group = lane_index(); group < kGroups; group += kWarp) {
    mass += masses[group] * relative_mass(bests[group].result, top);
  }
  const float log_mass = fast_log2(warp_sum(mass)) / kLog2E;
  const auto logprob = [&](float score) { return bounded(score - from_sort_key(top) - log_mass); };

  if (lane_index() == 0) logprobs[0] = logprob(bounded(logits[ws::max(drawn[row], 0)]));
  for (int place = 0; place < kAlternatives; ++place) {
    const Candidate best = best_left();
    const int group = best.token / kGroupTokens;
    const Candidate next = Share(logits, group).best_behind(best);
    if (lane_index() == group % kWarp) {
      bests[group] = next;
      tokens[place] = best.token;
      logprobs[1 + place] = logprob(from_sort_key(best.result));
    }
  }
}
