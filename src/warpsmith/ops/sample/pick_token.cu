// The narrow half of sampling. A block owns one row: it finds the Gumbel-max winner among the tokens that
// pass the filters, and advances the row, so that the next decode step needs nothing from the host.
//
// Every filter is a floor under the score, and a pass over the row skips the groups that lie wholly below
// it. Min-p's floor follows from the highest score and top-k's from a radix select. Top-p's is never
// found: it is enough to weigh the tokens above the winner, and in the 1 - p of cases where they are too
// heavy, to draw among those alone.
#include "gumbel.cuh"

using namespace ws;

constexpr int kVocabulary = VOCABULARY;
constexpr int kWarps = WARPS;
constexpr int kThreads = kWarps * kWarp;
constexpr int kGroups = (kVocabulary + kGroupTokens - 1) / kGroupTokens;

constexpr int kDigitBits = 8;
constexpr int kDigits = 1 << kDigitBits;

// Each warp brings one value, and lane w of every warp leaves with warp w's. Lanes to spare get `T{}`.
template <class T>
WS_DEVICE T exchange(T value) {
  __shared__ T board[kWarps];
  sync_block();
  if (lane_index() == 0) board[warp_index()] = value;
  sync_block();
  return lane_index() < kWarps ? board[lane_index()] : T{};
}
WS_DEVICE float block_sum(float value) { return warp_sum(exchange(warp_sum(value))); }
WS_DEVICE uint32 block_max(uint32 value) { return warp_max(exchange(warp_max(value))); }
WS_DEVICE Candidate block_winner(Candidate candidate) { return warp_winner(exchange(warp_winner(candidate))); }

// The key of the given rank, counting from 1 at the highest, among those that `each` passes to its argument.
template <class Each>
WS_DEVICE uint32 radix_select(uint32 rank, Each each) {
  __shared__ uint32 counts[kDigits];
  constexpr int kLaneDigits = kDigits / kWarp;
  uint32 found = 0;
  for (int shift = 32 - kDigitBits; shift >= 0; shift -= kDigitBits) {
    sync_block();
    for (int digit = threadIdx.x; digit < kDigits; digit += kThreads) counts[digit] = 0;
    sync_block();
    each([&](uint32 key) {
      const uint32 digit = (key ^ found) >> shift;  // out of range unless the digits before it match
      if (digit < kDigits) atomic_add(&counts[digit], 1u);
    });
    sync_block();

    // Every warp walks down the counts for itself, lane 0 holding the highest digits.
    int digit = kDigits - 1 - lane_index() * kLaneDigits;
    uint32 lane_count = 0;
    for (int i = 0; i < kLaneDigits; ++i) lane_count += counts[digit - i];
    uint32 above = warp_running_sum(lane_count) - lane_count;
    const int holder = warp_max(above < rank ? lane_index() : 0u);
    if (lane_index() == holder) {
      while (above + counts[digit] < rank) above += counts[digit--];
    }
    found |= shuffle(static_cast<uint32>(digit), holder) << shift;
    rank -= shuffle(above, holder);
  }
  return found;
}

struct Row {
  const uint128* keys;
  const Summary* summaries;
  const uint32* tops;  // each group's, in shared memory
  uint32 top;

  // Shares the tokens whose key is at least `floor` among the threads, always in the same way.
  template <class Visit>
  WS_DEVICE void each_token(uint32 floor, Visit visit) const {
    for (int first = warp_index(); first < kGroups; first += kThreads) {
      // Each lane looks at one group's top, and calls out its number plus one if the warp should read it.
      const int asked = first + lane_index() * kWarps;
      uint32 call = asked < kGroups && tops[asked] >= floor ? asked + 1 : 0;
      while (const uint32 loudest = warp_max(call)) {
        if (call == loudest) call = 0;
        const int group = loudest - 1;
        const uint128 lane_keys = keys[group * kWarp + lane_index()];
#pragma unroll
        for (int slot = 0; slot < kLaneTokens; ++slot) {
          if (lane_keys.word[slot] >= floor) visit(token_of(group, slot), lane_keys.word[slot]);
        }
      }
    }
  }

  WS_DEVICE uint32 key_of(int token) const {
    return keys[token / kGroupTokens * kWarp + token % kWarp].word[token % kGroupTokens / kWarp];
  }

  // k groups hold k tokens as high as their tops, so the k-th top is a floor that leaves about k groups.
  WS_DEVICE uint32 key_of_rank(uint32 rank) const {
    const auto each_top = [&](auto count) {
      for (int group = threadIdx.x; group < kGroups; group += kThreads) count(tops[group]);
    };
    const uint32 floor = rank <= kGroups ? radix_select(rank, each_top) : 1;
    return radix_select(rank, [&](auto count) { each_token(floor, [&](int, uint32 key) { count(key); }); });
  }

  WS_DEVICE float whole_mass() const {
    float mass = 0.0f;
    for (int group = threadIdx.x; group < kGroups; group += kThreads) {
      mass += summaries[group].mass * relative_mass(tops[group], top);
    }
    return block_sum(mass);
  }

  WS_DEVICE float mass_from(uint32 floor) const {
    float mass = 0.0f;
    each_token(floor, [&](int, uint32 key) { mass += relative_mass(key, top); });
    return block_sum(mass);
  }

  WS_DEVICE int winner_from(uint32 floor, uint64 stream) const {
    Candidate winner = {};
    each_token(floor, [&](int token, uint32 key) { winner.challenge(perturb(stream, token, key)); });
    return block_winner(winner).token;
  }

  // The winner among the tokens that pass the filters, given the winner among all.
  WS_DEVICE int filter(int token, const Settings& settings, uint64 stream) const {
    const uint32 kth = settings.top_k > 0 && settings.top_k < kVocabulary ? key_of_rank(settings.top_k) : 0;
    const uint32 floor = ws::max(kth, sort_key(from_sort_key(top) + settings.log_min_p));
    if (key_of(token) < floor) token = winner_from(floor, stream);
    if (settings.top_p == 1.0f) return token;

    const float nucleus = settings.top_p * (kth ? mass_from(kth) : whole_mass());
    for (uint32 key = key_of(token); key < top && mass_from(key + 1) >= nucleus; key = key_of(token)) {
      token = winner_from(key + 1, stream);
    }
    return token;
  }
};

extern "C" __global__ void __launch_bounds__(kThreads)
    pick_token(const uint128* keys,           // [rows, groups, lanes]
               const Summary* all_summaries,  // [rows, groups]
               const uint32* magnitudes,      // [rows, groups]
               int width,                     // the rows of a sequence
               const int* positions,          // [rows]; negative for a padding row
               Rows state,
               int* drawn,  // [rows]; if null, the token is certain, and `state` moves on to it
               int64 drawn_stride) {
  __shared__ uint32 tops[kGroups];
  const int64 row = blockIdx.x;
  const Settings settings = state.settings[blockIdx.x / width];
  const int position = positions[row];
  pdl_wait_and_launch();
  if (position < 0) return;

  const Summary* summaries = all_summaries + row * kGroups;
  uint32 top = 0, largest = 0;
  Candidate winner = {};
  for (int group = threadIdx.x; group < kGroups; group += kThreads) {
    const Summary summary = summaries[group];
    tops[group] = summary.top;
    top = ws::max(top, summary.top);
    largest = ws::max(largest, magnitudes[row * kGroups + group]);
    winner.challenge(summary.winner);
  }
  int token = is_usable(block_max(largest)) ? block_winner(winner).token : kNoToken;
  if (token != kNoToken && settings.filtered()) {
    const Row scores = {keys + row * kGroups * kWarp, summaries, tops, block_max(top)};
    token = scores.filter(token, settings, split_mix(settings.seed, position));
  }

  if (threadIdx.x != 0) return;
  if (drawn) {
    drawn[row * drawn_stride] = token;
  } else {
    state.advance(row, token, position + 1, settings, kVocabulary);
  }
}
