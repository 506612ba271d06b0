// The feed-forward sublayer: routing, the experts, and the sum of each token's. `ops/moe/reference.py` and
// `ops/route/routing.py` are its specification.
#pragma once

#include "linear.h"

namespace ws::cpu {

struct Routing {
  int64_t top_k, is_softmax, renormalize;
  int64_t groups, top_groups, group_leaders;  // a group's score is the sum of so many of its best
  const float *selection_bias, *expert_scales;
  double scale;
};

enum Activation : int64_t { kSilu, kGelu, kGeluTanh, kSwigluOai };  // in the order of `ACTIVATIONS`

// A dense MLP has one expert and a router of no parts.
struct Moe {
  Projection gate, up, down;
  int64_t experts;
  Activation activation;
  double alpha, limit;
  Linear router;
  Norm router_norm;  // if it is not that of the experts
  Routing routing;
};

struct Route {
  int32_t expert;
  float weight;
};

// The index of the largest value that is not yet taken, which it then is. Ties go to the lower index.
inline int64_t take_best(const float* values, bool* taken, int64_t count) {
  int64_t best = -1;
  for (int64_t i = 0; i < count; ++i) {
    if (!taken[i] && (best < 0 || values[i] > values[best])) best = i;
  }
  taken[best] = true;
  return best;
}

// Marks as taken every expert outside the best groups.
inline void bar_groups(const Routing& routing, const float* biased, int64_t experts, bool* taken) {
  const int64_t size = experts / routing.groups;
  float scores[routing.groups];
  bool chosen[routing.groups];
  for (int64_t group = 0; group < routing.groups; ++group) {
    scores[group] = chosen[group] = 0;
    for (int64_t i = 0, first = group * size; i < min(routing.group_leaders, size); ++i) {
      scores[group] += biased[first + take_best(biased + first, taken + first, size)];
    }
  }
  for (int64_t i = 0; i < routing.top_groups; ++i) take_best(scores, chosen, routing.groups);
  for (int64_t i = 0; i < experts; ++i) taken[i] = !chosen[i / size];
}

// One token's experts. A NaN logit makes all of their weights NaN.
inline void route(const Routing& routing, const float* logits, int64_t experts, Route* routes) {
  float scores[experts], biased[experts], largest = logits[0], total = 0;
  bool taken[experts], undefined = false;
  for (int64_t i = 0; i < experts; ++i) largest = max(largest, logits[i]);
  for (int64_t i = 0; i < experts; ++i) {
    total += scores[i] = routing.is_softmax ? __builtin_expf(logits[i] - largest) : sigmoid(logits[i]);
  }
  for (int64_t i = 0; i < experts; ++i) {
    if (routing.is_softmax) scores[i] /= total;
    biased[i] = scores[i] + (routing.selection_bias ? routing.selection_bias[i] : 0);
    undefined |= biased[i] != biased[i];
    taken[i] = false;
  }
  if (routing.groups > 1) bar_groups(routing, biased, experts, taken);

  largest = -__builtin_inff(), total = 0;
  for (Route* each = routes; each < routes + routing.top_k; ++each) {
    each->expert = take_best(routing.selection_bias ? biased : logits, taken, experts);  // logits never underflow
    largest = max(largest, logits[each->expert]);
  }
  const bool again = routing.renormalize && routing.is_softmax;
  for (Route* each = routes; each < routes + routing.top_k; ++each) {
    total += each->weight = again ? __builtin_expf(logits[each->expert] - largest) : scores[each->expert];
  }
  const float factor = undefined ? __builtin_nanf("") : routing.scale / (routing.renormalize ? total + 1e-20f : 1);
  for (Route* each = routes; each < routes + routing.top_k; ++each) {
    each->weight *= factor * (routing.expert_scales ? routing.expert_scales[each->expert] : 1);
  }
}

WS_INLINE Floats activate(const Moe& layer, Floats gate, Floats up) {
  switch (layer.activation) {
    case kSilu:
      return gate * sigmoid(gate) * up;
    case kGelu:
      for (int i = 0; i < kLanes; ++i) gate[i] *= 0.5f * __builtin_erfcf(gate[i] * -0.707106781f);
      return gate * up;
    case kGeluTanh:  // 1 + tanh(x) = 2 sigmoid(2x)
      return gate * sigmoid(1.59576912f * (gate + 0.044715f * gate * gate * gate)) * up;
    default:
      const Floats limit = broadcast(layer.limit);
      gate = gate > limit ? limit : gate;
      return gate * sigmoid(float(layer.alpha) * gate) * ((up > limit ? limit : up < -limit ? -limit : up) + 1);
  }
}

// y += scale * layer(input), where `input` is the normalised x.
inline void add_experts(Team& team, const Moe& layer, const float* x, const Input& input, float scale, float* y) {
  const int64_t tokens = input.tokens, hidden = input.values.width, inner = layer.gate.weight.rows;
  const int64_t top_k = layer.router.count ? layer.routing.top_k : 1, assignments = tokens * top_k;

  const Buffer<Route> routes(assignments);
  if (layer.router.count) {
    const Buffer<float> logits(tokens * layer.experts);
    if (layer.router_norm.weight) {
      project(team, layer.router, layer.router_norm, x, tokens, nullptr, 1, logits);
    } else {
      linear(team, layer.router, input, logits);
    }
    team.for_each(tokens, [&](int64_t t) {
      route(layer.routing, logits + t * layer.experts, layer.experts, routes + t * top_k);
    });
  } else {
    for (int64_t t = 0; t < tokens; ++t) routes[t] = {0, 1.0f};
  }

  // A counting sort gives each assignment its row, among those of its expert.
  const Activations gates(assignments, inner), ups(assignments, inner), results(assignments, hidden);
  const Buffer<int64_t> ends(layer.experts + 1), row_of(assignments);
  const Buffer<const float*> inputs(assignments), intermediates(assignments);
  memset(ends, 0, (layer.experts + 1) * sizeof(int64_t));
  for (int64_t i = 0; i < assignments; ++i) ++ends[routes[i].expert + 1];
  for (int64_t expert = 0; expert < layer.experts; ++expert) ends[expert + 1] += ends[expert];
  for (int64_t i = 0; i < assignments; ++i) {
    const int64_t row = row_of[i] = ends[routes[i].expert]++;
    inputs[row] = input.rows[i / top_k], intermediates[row] = gates[row];
  }

  const Buffer<Product> gate_up(2 * layer.experts), down(layer.experts);
  int64_t active = 0;
  for (int64_t expert = 0, first = 0; expert < layer.experts; first = ends[expert++]) {
    const int64_t count = ends[expert] - first;
    if (!count) continue;
    gate_up[2 * active] = {&layer.gate, expert, count, inputs + first, gates[first], gates.stride};
    gate_up[2 * active + 1] = {&layer.up, expert, count, inputs + first, ups[first], ups.stride};
    down[active++] = {&layer.down, expert, count, intermediates + first, results[first], results.stride};
  }

  multiply(team, gate_up, 2 * active);
  team.for_each(assignments, [&](int64_t row) {
    for (int64_t i = 0; i < inner; i += kLanes) {
      store(gates[row] + i, activate(layer, load<Floats>(gates[row] + i), load<Floats>(ups[row] + i)));
    }
    gates.pad(row);
  });
  multiply(team, down, active);

  team.for_each(tokens, [&](int64_t t) {
    float* total = results[row_of[t * top_k]];
    for (int64_t slot = t * top_k; slot < (t + 1) * top_k; ++slot) {
      const float *result = results[row_of[slot]], weight = routes[slot].weight;
      if (result == total) {
        for (int64_t i = 0; i < hidden; ++i) total[i] *= weight;
      } else {
        for (int64_t i = 0; i < hidden; ++i) total[i] += weight * result[i];
      }
    }
    for (int64_t i = 0; i < hidden; ++i) y[t * hidden + i] += scale * total[i];
  });
}

// y = residual + scale * (routed(norm(x)) + shared(norm(x))). `shared` and the residual may be null. y lies apart.
inline void feed_forward(Team& team, const Moe& routed, const Moe* shared, const Norm& norm, const float* x,
                         int64_t tokens, const float* residual, float scale, float* y) {
  const int64_t hidden = routed.down.weight.rows, bytes = tokens * hidden * sizeof(float);
  const Input input(team, x, tokens, hidden, norm);
  residual ? memcpy(y, residual, bytes) : memset(y, 0, bytes);
  add_experts(team, routed, x, input, scale, y);
  if (shared) add_experts(team, *shared, x, input, scale, y);
}

}  // namespace ws::cpu
