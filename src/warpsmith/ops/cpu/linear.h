// A linear layer, with the norm before it and the residual after it.
#pragma once

#include "matmul.h"

namespace ws::cpu {

struct Norm {
  const float* weight;  // null for no norm
  int64_t width;
  double epsilon;
};

constexpr int kMaxParts = 8;

// Matrices with one width, whose rows follow one another.
struct Linear {
  Projection parts[kMaxParts];
  int64_t count, rows;

  int64_t width() const { return parts[0].weight.width; }
};

// y = x * weight / rms(x). The weight may be null, and y may be x.
inline void rms_norm(const float* x, const float* weight, int64_t width, float epsilon, float* y) {
  Floats squares = {};
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes) squares += load<Floats>(x + i) * load<Floats>(x + i);
  float total = sum(squares);
  for (; i < width; ++i) total += x[i] * x[i];
  const float factor = 1 / __builtin_sqrtf(total / width + epsilon);
  for (i = 0; i < width; ++i) y[i] = x[i] * factor * (weight ? weight[i] : 1.0f);
}

// The rows of x, perhaps normalised, and a pointer to each.
struct Input {
  Input(Team& team, const float* x, int64_t tokens, int64_t width, const Norm& norm)
      : tokens(tokens), values(tokens, width), rows(tokens) {
    team.for_each(tokens, [&](int64_t t) {
      if (norm.weight) {
        rms_norm(x + t * width, norm.weight, width, norm.epsilon, values[t]);
      } else {
        memcpy(values[t], x + t * width, width * sizeof(float));
      }
      values.pad(t);
      rows[t] = values[t];
    });
  }

  const int64_t tokens;
  const Activations values;
  const Buffer<const float*> rows;
};

// y = x @ layer.T + bias.
inline void linear(Team& team, const Linear& layer, const Input& x, float* y) {
  Product products[kMaxParts];
  for (int64_t i = 0; i < layer.count; y += layer.parts[i++].weight.rows) {
    products[i] = {&layer.parts[i], 0, x.tokens, x.rows, y, layer.rows};
  }
  multiply(team, products, layer.count);
}

// y = residual + scale * (norm(x) @ layer.T + bias). The residual may be null, and may not be y.
inline void project(Team& team, const Linear& layer, const Norm& norm, const float* x, int64_t tokens,
                    const float* residual, float scale, float* y) {
  linear(team, layer, Input(team, x, tokens, layer.width(), norm), y);
  if (!residual && scale == 1) return;
  team.for_each(tokens, [&](int64_t t) {
    for (int64_t i = t * layer.rows; i < (t + 1) * layer.rows; ++i) y[i] = (residual ? residual[i] : 0) + scale * y[i];
  });
}

}  // namespace ws::cpu
