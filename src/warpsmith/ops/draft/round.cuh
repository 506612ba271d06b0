// The buffers of a round of speculation. layout.py explains their fields.
#pragma once

#include "ops/sample/gumbel.cuh"

namespace ws {

struct Plan {
  int limit, model_drafts, guess_drafts, guess_start;
  int guess[GUESS_TOKENS], end_tokens[END_TOKENS];
};

struct Outcome {
  int drafted, by_model, count;
  int tokens[1 + MAX_DRAFTS];
};

struct RoundBuffers {
  const Plan* plans;
  Outcome* outcomes;
  int *tokens, *positions, *drawn;  // [sequences, width]
  int* model_positions;             // [model steps, sequences]
};

}  // namespace ws
