// Finishes the convolution with the taps that lie within the batch, and adds its SiLU to the streams. It also writes
// the batch's rows to their slot, and to any snapshot. A thread owns eight channels of one token.
#include "ops/ngram/history.cuh"

using namespace ws;

extern "C" __global__ void __launch_bounds__(kThreads)
    ngram_conv(History history, const float* convolution, const Element* inputs, const float* older, float* output) {
  pdl_wait_and_launch();
  const int row = blockIdx.x, channel = (blockIdx.y * kThreads + threadIdx.x) * kVec;
  const int position = history.rows.positions[row];
  if (channel >= kChannels || position < 0) return;
  const int64 at = int64{row} * kChannels + channel;
  const auto input = [&](int age) { return Elements::load(inputs + at - age * kChannels); };

  const Floats x = Floats::load(output + at), from_slot = Floats::load(older + at);
  float sums[kVec];
#pragma unroll
  for (int i = 0; i < kVec; ++i) sums[i] = from_slot[i];
#pragma unroll
  for (int tap = 0; tap < kConvKernel; ++tap) {
    if (history.rows.has_earlier(row, age_of(tap))) add_tap(sums, convolution, tap, channel, input(age_of(tap)));
  }
#pragma unroll
  for (int i = 0; i < kVec; ++i) sums[i] = fmaf(sums[i], sigmoid(sums[i]), x[i]);
  Floats::of(sums).store(output + at);

  const auto store = [&](int slot, int age) {
    history.store(slot, position - age, channel, input(age), history.tokens[row - age]);
  };
  if (!history.rows.has_later(row, kRing)) store(history.slot(row), 0);
  const int snapshot = history.snapshot(row);
  for (int age = 0; snapshot >= 0 && age < kHistory && history.rows.has_earlier(row, age); ++age) store(snapshot, age);
}
