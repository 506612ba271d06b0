// The CPU back end's library: what `kernels.py` calls. Each function returns whether it found the memory that it needs.
#include "attention.h"
#include "delta.h"
#include "moe.h"

using namespace ws::cpu;

// A layer of attention and a feed-forward network, each with a norm before it.
struct Layer {
  Norm attention_norm;
  Linear qkv;
  Attention attention;
  Linear output;
  double attention_scale;
  Norm ffn_norm;
  const Moe *routed, *shared;
  double ffn_scale;
};

#pragma GCC visibility push(default)
extern "C" {

const char* instruction_set() { return WS_ISA; }

// The format of this name in `QUANT_FORMATS`, or null if it has no reader here.
const Format* format_named(const char* name) {
#define WS_FORMAT(kind, reader) \
  if (!strcmp(name, #reader)) return &kind<reader>
  WS_FORMAT(kFloatFormat, F32);
  WS_FORMAT(kFloatFormat, F16);
  WS_FORMAT(kFloatFormat, BF16);
  WS_FORMAT(kFloatFormat, FP8_BLOCK);
  WS_FORMAT(kIntegerFormat, Q2_K);
  WS_FORMAT(kIntegerFormat, Q3_K);
  WS_FORMAT(kIntegerFormat, Q4_K);
  WS_FORMAT(kIntegerFormat, Q5_K);
  WS_FORMAT(kIntegerFormat, Q6_K);
  WS_FORMAT(kIntegerFormat, Q4_0);
  WS_FORMAT(kIntegerFormat, Q4_1);
  WS_FORMAT(kIntegerFormat, Q5_0);
  WS_FORMAT(kIntegerFormat, Q5_1);
  WS_FORMAT(kIntegerFormat, Q8_0);
  WS_FORMAT(kIntegerFormat, IQ4_NL);
  WS_FORMAT(kIntegerFormat, IQ4_XS);
  WS_FORMAT(kIntegerFormat, MXFP4);
  WS_FORMAT(kIntegerFormat, NVFP4);
  WS_FORMAT(kIntegerFormat, INT4_G32);
  WS_FORMAT(kIntegerFormat, INT4_G64);
  WS_FORMAT(kIntegerFormat, INT4_G128);
  WS_FORMAT(kIntegerFormat, Q1_0);
  WS_FORMAT(kIntegerFormat, Q2_0);
  return nullptr;
}

bool run_embed(const Threads* threads, const Matrix* table, const int32_t* tokens, int64_t count, double scale,
               float* y) {
  return Team::run(count > 1 ? *threads : Threads{nullptr, 1}, [&](Team& team) {
    const Activations rows(count, table->width);
    team.for_each(count, [&](int64_t t) {
      table->format->decode(table->row(0, max(tokens[t], 0)), 0, table->width, rows[t]);
      for (int64_t i = 0; i < table->width; ++i) y[t * table->width + i] = rows[t][i] * float(scale);
    });
  });
}

bool run_project(const Threads* threads, const Linear* layer, const Norm* norm, const float* x, int64_t tokens,
                 const float* residual, double scale, float* y) {
  return Team::run(*threads, [&](Team& team) { project(team, *layer, *norm, x, tokens, residual, scale, y); });
}

bool run_feed_forward(const Threads* threads, const Moe* routed, const Moe* shared, const Norm* norm, const float* x,
                      int64_t tokens, const float* residual, double scale, float* y) {
  return Team::run(*threads,
                   [&](Team& team) { feed_forward(team, *routed, shared, *norm, x, tokens, residual, scale, y); });
}

bool run_attend(const Threads* threads, const Attention* layer, const KvCache* cache, const Batch* batch,
                const float* qkv, float* y) {
  return Team::run(*threads, [&](Team& team) { AttentionPass(*layer, *cache, *batch).run(team, qkv, y); });
}

bool run_delta(const Threads* threads, const GatedDelta* layer, const DeltaState* state, const Batch* batch,
               const float* projected, float* y) {
  return Team::run(*threads, [&](Team& team) { DeltaPass(*layer, *state, *batch, projected).run(team, y); });
}

// Passes the residual stream through so many layers, from x to y.
bool run_layers(const Threads* threads, const Layer* layers, const KvCache* caches, int64_t count, const Batch* batch,
                const float* x, float* y) {
  return Team::run(*threads, [&](Team& team) {
    const int64_t tokens = batch->tokens;
    for (int64_t i = 0; i < count; ++i, x = y) {
      const Layer& layer = layers[i];
      const Buffer<float> qkv(tokens * layer.qkv.rows), mixed(tokens * layer.output.width());
      const Buffer<float> stream(tokens * layer.output.rows);
      project(team, layer.qkv, layer.attention_norm, x, tokens, nullptr, 1, qkv);
      AttentionPass(layer.attention, caches[i], *batch).run(team, qkv, mixed);
      project(team, layer.output, {}, mixed, tokens, x, layer.attention_scale, stream);
      feed_forward(team, *layer.routed, layer.shared, layer.ffn_norm, stream, tokens, stream, layer.ffn_scale, y);
    }
  });
}

}  // extern "C"
#pragma GCC visibility pop
