// The wide half of sampling. A warp owns one group of a row's tokens: it applies the penalties and the
// temperature, finds the group's winner, and leaves a summary. The row is then 20 bytes a group, which is all that
// `pick_token` reads unless a filter is on, and which tells it what to skip if one is.
#include "gumbel.cuh"

using namespace ws;

constexpr int kVocabulary = VOCABULARY;
constexpr int kWarps = WARPS;
constexpr int kGroups = (kVocabulary + kGroupTokens - 1) / kGroupTokens;

extern "C" __global__ void __launch_bounds__(kWarps* kWarp)
    score_tokens(const float* logits,           // [rows, vocabulary]
                 int width,                     // the rows of a sequence: its last token, then its drafts
                 const int* tokens,             // [rows]: read only for drafts
                 const int* positions,          // [rows]
                 const Settings* all_settings,  // [sequences]
                 const uint128* seen,           // [sequences, groups]: a bit a token
                 const int* counts,             // [sequences, vocabulary]: read only in those that are counted
                 const uint128* allowed,        // [rows, groups]: a bit a token, or null to allow all
                 uint128* keys,                 // [rows, groups, lanes]
                 Summary* summaries,            // [rows, groups]
                 uint32* magnitudes) {          // [rows, groups]: of the largest logit
  const int64 row = blockIdx.y, sequence = blockIdx.y / width;
  const int group = blockIdx.x * kWarps + warp_index();
  const int64 place = row * kGroups + group;
  pdl_wait_and_launch();
  if (group >= kGroups) return;

  float logit[kLaneTokens];
#pragma unroll
  for (int slot = 0; slot < kLaneTokens; ++slot) {
    logit[slot] = logits[row * kVocabulary + ws::min(token_of(group, slot), kVocabulary - 1)];
  }
  const uint128 repeated = seen[sequence * kGroups + group];
  const uint128 permitted = allowed ? allowed[place] : uint128{~0u, ~0u, ~0u, ~0u};
  const Settings settings = all_settings[sequence];
  const uint64 stream = split_mix(settings.seed, positions[row]);

  int drafted[kLaneTokens] = {};  // the penalties count the drafts up to this row as drawn
  for (int64 draft = sequence * width + 1; draft <= row; ++draft) {
#pragma unroll
    for (int slot = 0; slot < kLaneTokens; ++slot) drafted[slot] += tokens[draft] == token_of(group, slot);
  }

  uint128 lane_keys = {};
  uint32 top = 0, largest = 0;
  Candidate winner = {};
#pragma unroll
  for (int slot = 0; slot < kLaneTokens; ++slot) {
    const int token = token_of(group, slot);
    if (token >= kVocabulary) continue;
    float score = logit[slot];
    largest = ws::max(largest, magnitude(score));
    if (repeated.word[slot] >> lane_index() & 1 || drafted[slot]) {
      score = score < 0.0f ? score * settings.penalty : score / settings.penalty;
    }
    if (const int count = settings.counted() ? counts[sequence * kVocabulary + token] + drafted[slot] : 0) {
      score -= settings.presence + settings.frequency * count;
    }
    if (!settings.greedy()) score /= settings.temperature;
    if (!(permitted.word[slot] >> lane_index() & 1)) score = -kLargest;
    const uint32 key = sort_key(bounded(score));
    winner.challenge(settings.greedy() ? Candidate{key, static_cast<uint32>(token)} : perturb(stream, token, key));
    top = ws::max(top, key);
    lane_keys.word[slot] = key;
  }
  winner = warp_winner(winner);
  largest = warp_max(largest);

  float mass = 0.0f;
  if (settings.filtered()) {
    keys[place * kWarp + lane_index()] = lane_keys;
    top = warp_max(top);
#pragma unroll
    for (const uint32 key : lane_keys.word) mass += key ? relative_mass(key, top) : 0.0f;
    mass = warp_sum(mass);
  }
  if (lane_index() == 0) summaries[place] = {top, mass, winner}, magnitudes[place] = largest;
}
