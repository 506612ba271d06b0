// Lays out a round's rows, from each sequence's plan and the token and position that the previous step left it at. A
// thread owns a sequence. The model's drafts are filled in later, as it draws them.
#include "round.cuh"

using namespace ws;

extern "C" __global__ void __launch_bounds__(kWarp)
    propose_drafts(const int* last_tokens, const int* last_positions, RoundBuffers round, int sequences, int width,
                   int model_steps) {
  pdl_wait_and_launch();
  const int row = blockIdx.x * kWarp + threadIdx.x;
  if (row >= sequences) return;
  const Plan& plan = round.plans[row];
  const int token = last_tokens[row], position = last_positions[row];

  const int at = position - plan.guess_start;
  const bool guesses =
      plan.guess_drafts > 0 && at >= 0 && at + plan.guess_drafts < GUESS_TOKENS && plan.guess[at] == token;
  const int wanted = guesses ? plan.guess_drafts : ws::min(plan.model_drafts, model_steps);
  const int room = position > 0 ? ws::min(width - 1, plan.limit - 2 - position) : 0;  // a token follows the last draft
  const int count = ws::max(ws::min(wanted, room), 0);

  for (int i = 0; i < width; ++i) {
    round.tokens[row * width + i] = i == 0 ? token : guesses && i <= count ? plan.guess[at + i] : 0;
    round.positions[row * width + i] = i <= count ? position + i : -1;
  }
  for (int i = 0; i < model_steps; ++i)
    round.model_positions[i * sequences + row] = !guesses && i < count ? position + i : -1;
  round.outcomes[row].drafted = count;
  round.outcomes[row].by_model = !guesses;
}
