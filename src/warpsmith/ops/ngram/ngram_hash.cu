// The row of the table for each head of each token. A thread owns one of them. Padding rows get row 0.
#include "ops/ngram/history.cuh"

using namespace ws;

constexpr int kHeads = HEADS, kHeadsPerOrder = kHeads / (kNgramSize - 1);
constexpr int kBoundary = BOUNDARY;

struct Hash {
  uint64 multipliers[kNgramSize], sizes[kHeads], offsets[kHeads];
};

extern "C" __global__ void __launch_bounds__(kThreads) ngram_hash(History history, const Hash* hash, int* ids) {
  pdl_wait_and_launch();
  const int index = blockIdx.x * kThreads + threadIdx.x, row = index / kHeads, head = index % kHeads;
  if (row >= history.rows.count) return;
  const int position = history.rows.positions[row];

  uint64 mixed = history.tokens[row] * hash->multipliers[0];
  bool ended = false;
  for (int age = 1; age <= head / kHeadsPerOrder + 1; ++age) {
    int token = kBoundary;
    if (!ended && position >= age)
      token =
          history.is_in_slot(row, age) ? history.token(history.slot(row), position - age) : history.tokens[row - age];
    ended = token == kBoundary;
    mixed ^= token * hash->multipliers[age];
  }
  ids[index] = position < 0 ? 0 : mixed % hash->sizes[head] + hash->offsets[head];
}
