// Ends a round. The sampler's noise depends only on the seed and the position, so the token drawn after each row is
// the one that a plain step would draw there, and a draft is right exactly if it equals it. A thread owns a sequence.
#include "round.cuh"

using namespace ws;

extern "C" __global__ void __launch_bounds__(kWarp)
    accept_drafts(Rows rows, RoundBuffers round, int sequences, int width, int vocabulary) {
  pdl_wait_and_launch();
  const int row = blockIdx.x * kWarp + threadIdx.x;
  if (row >= sequences) return;
  const int *tokens = round.tokens + row * width, *drawn = round.drawn + row * width;
  int* positions = round.positions + row * width;
  Outcome& outcome = round.outcomes[row];
  const int position = positions[0], drafted = outcome.drafted;
  const Settings settings = rows.settings[row];

  int count = 0;
  for (bool goes_on = true; goes_on;) {
    const int token = position < 0 ? kNoToken : drawn[count];
    outcome.tokens[count++] = token;
    if (position >= 0) rows.advance(row, token, position + count, settings, vocabulary);
    goes_on = count <= drafted && token == tokens[count] && token != kNoToken;
    for (const int end : round.plans[row].end_tokens) goes_on &= token != end;
  }
  outcome.count = count;
  for (int i = count; i < width; ++i) positions[i] = -1;
}
