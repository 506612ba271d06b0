// Runs products in each format that is named, then whole layers, and writes the results to stdout as floats.
// `other_builds.py` compares them between builds that Python cannot load. Every array has its exact size on the heap.
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <random>
#include <thread>
#include <vector>

#include "ops/cpu/kernels.cpp"

namespace {

constexpr int kHidden = 256, kHeads = 4, kKvHeads = 2, kHeadDim = 64, kExperts = 4, kPages = 2;
std::mt19937 generator;
std::deque<std::vector<uint8_t>> allocations;

float* floats(int count, float scale) {
  auto* values = reinterpret_cast<float*>(allocations.emplace_back(count * sizeof(float)).data());
  for (int i = 0; i < count; ++i) values[i] = scale * (int(generator() % 2001) - 1000) / 1000;
  return values;
}

// A format's name and sizes, as the command line gives them.
struct Layout {
  const Format* format;
  int block, code_bytes, header_bytes;

  // Bit 6 of every byte of a float is clear, which keeps it under 2.
  Projection random(int experts, int rows, int width) const {
    const auto plane = [&](int64_t bytes, uint8_t mask) {
      std::vector<uint8_t>& data = allocations.emplace_back(experts * rows * bytes);
      for (uint8_t& byte : data) byte = generator() & mask;
      return data.data();
    };
    const RowStride row = {ceil_div(width, block) * code_bytes, ceil_div(width, block) * header_bytes};
    const Row first = {plane(row.codes, format->quantize ? 0xff : 0xbf), plane(row.headers, 0xbf)};
    return {{format, first, {rows * row.codes, rows * row.headers}, row, rows, width}};
  }
  Linear linear(int rows, int width) const { return {{random(1, rows, width)}, 1, rows}; }
};

void in_parallel(void (*function)(void*), void* argument, unsigned count, unsigned) {
  std::vector<std::thread> others;
  while (others.size() + 1 < count) others.emplace_back(function, argument);
  function(argument);
  for (std::thread& thread : others) thread.join();
}

constexpr Threads kThreads = {in_parallel, 3};

void print(const float* values, int count) {
  fwrite(&count, sizeof count, 1, stdout);
  fwrite(values, sizeof(float), count, stdout);
}

void products(const Layout& layout) {
  const int rows = 21, width = 1280 + max(layout.block, 8);
  const Linear layer = layout.linear(rows, width);
  const Norm none = {};
  for (const int tokens : {1, 3, 11}) {
    float* y = floats(tokens * rows, 0);
    run_project(&kThreads, &layer, &none, floats(tokens * width, 1), tokens, nullptr, 1, y);
    print(y, tokens * rows);
  }
}

void layers(const char* cache_format, Activation activation) {
  const Layout dense = {format_named("BF16"), 1, 2, 0};
  const Norm norm = {floats(kHidden, 0.5f), kHidden, 1e-5};
  Attention attention = {kHeads, kKvHeads, kHeadDim, false, false, 0.125, floats(64 * kHeadDim, 1), 64, kHeadDim};
  attention.value_epsilon = -1, attention.clip = 30;
  Moe moe = {dense.random(kExperts, 40, kHidden), dense.random(kExperts, 40, kHidden),
             dense.random(kExperts, kHidden, 40)};
  moe.experts = kExperts, moe.activation = activation, moe.alpha = 1.702, moe.limit = 7;
  moe.router = dense.linear(kExperts, kHidden), moe.routing = {2, true, true, 1, 1, 1, nullptr, nullptr, 1};
  const Linear qkv = dense.linear(attention.columns(), kHidden), output = dense.linear(kHidden, kHeads * kHeadDim);
  const Layer layer = {norm, qkv, attention, output, 1, norm, &moe, nullptr, 1};

  const int words = kPages * kKvHeads * kPageTokens * kHeadDim / (strcmp(cache_format, "F32") ? 2 : 1);
  const auto page_bytes = [&] { return reinterpret_cast<uint8_t*>(floats(words, 0)); };
  const KvCache cache = {format_named(cache_format), page_bytes(), page_bytes()};
  int32_t positions[41], table[kPages] = {1, 0}, bounds[] = {0, 40};
  for (int i = 0; i < 41; ++i) positions[i] = i;
  const Batch prefill = {40, 0, 1, 0, positions, bounds, table, table, 1, kPages};
  const Batch decode = {1, 1, 1, 0, positions + 40, nullptr, table, table, 0, kPages};
  for (const Batch& batch : {prefill, decode}) {
    float* y = floats(batch.tokens * kHidden, 0);
    run_layers(&kThreads, &layer, &cache, 1, &batch, floats(batch.tokens * kHidden, 1), y);
    print(y, batch.tokens * kHidden);
  }
}

void delta() {
  constexpr int kDim = 32, kChannels = 4 * kDim, kColumns = 6 * kDim + 4, kTokens = 5;
  constexpr float kDecayRates[] = {-0.1f, -2};
  const GatedDelta layer = {1,
                            2,
                            kDim,
                            kDim,
                            4,
                            false,
                            false,
                            floats(4 * kChannels, 1),
                            kDecayRates,
                            floats(2, 1),
                            {floats(kDim, 1), kDim, 1e-3},
                            1e-6};
  int32_t lengths[2], positions[] = {0, 1, 2, 3, 4, 3, 4, 5, 6, 7}, slot = 0;
  auto* ring = reinterpret_cast<uint8_t*>(floats((4 + kMaxDrafts) * kChannels, 0));
  const DeltaState state = {format_named("F32"), ring, floats(2 * kDim * kDim, 0),
                            floats(2 * kMaxDrafts * (2 * kDim + 4), 0), lengths};
  for (const int first : {0, kTokens}) {  // four drafts, of which two are accepted
    Batch batch = {kTokens, kTokens, kTokens, 0, positions + first};
    batch.state_slots = &slot;
    float* y = floats(kTokens * 2 * kDim, 0);
    run_delta(&kThreads, &layer, &state, &batch, floats(kTokens * kColumns, 1), y);
    print(y, kTokens * 2 * kDim);
  }
}

}  // namespace

int main(int count, char** arguments) {
  fprintf(stderr, "%s\n", instruction_set());
  for (char** each = arguments + 1; each < arguments + count; each += 4) {
    if (const Format* format = format_named(*each)) products({format, atoi(each[1]), atoi(each[2]), atoi(each[3])});
  }
  delta(), layers("F32", kSilu), layers("F16", kGeluTanh), layers("BF16", kSwigluOai);
}
