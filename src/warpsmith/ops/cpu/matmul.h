// Products of weights and activations: any number at once, so that the threads share out all of a layer's experts.
//
// A few tokens take the format's GEMV, which is bound by memory. More take a GEMM in FP32: it decodes a panel of rows
// into L1, and passes a block of tokens over it. One thread computes each result, in an order that depends only on
// which of the two ran, so the number of threads changes no bit.
#pragma once

#include "formats.h"
#include "team.h"

namespace ws::cpu {

// A matrix for each expert. A lone one is expert 0. `structs.py` mirrors the structs that come from Python.
struct Matrix {
  const Format* format;
  Row first;
  RowStride expert_stride, row_stride;
  int64_t rows, width;

  Row row(int64_t expert, int64_t index) const {
    return advance(advance(first, expert_stride, expert), row_stride, index);
  }
};

struct Projection {
  Matrix weight;
  Matrix bias;  // dense, with one row for each expert; it has no format if there is none
};

// Rows of FP32 as the kernels read them. They are zero from `width` to the end of a chunk, and their stride keeps them
// in different sets of the cache.
class Activations {
 public:
  Activations(int64_t rows, int64_t width)
      : width(width), stride(round_up(width, kChunk) + kCacheLine / sizeof(float)), data_(rows * stride) {}

  float* operator[](int64_t row) const { return data_ + row * stride; }
  void pad(int64_t row) const { memset((*this)[row] + width, 0, (round_up(width, kChunk) - width) * sizeof(float)); }

  const int64_t width, stride;

 private:
  Buffer<float> data_;
};

// y[t] = one expert's weight times x[t], plus its bias.
struct Product {
  const Projection* projection;
  int64_t expert, tokens;
  const float* const* x;  // rows of `Activations`
  float* y;
  int64_t y_stride;
};

constexpr int kGemvInputBytes = 36 << 10;                    // the planes of one call stay in L1
constexpr int kPanelRows = kRegisters / 4, kTileTokens = 3;  // with their sums, these fill the registers
constexpr int kPanelWidth = 1024;                            // a panel stays in L1,
constexpr int kBlockTokens = kLanes == 16 ? 144 : 72;        // and a block of tokens in L2
constexpr int kGemmRows = 64;                                // of a task
constexpr int kPanelStride = kPanelWidth + kCacheLine / sizeof(float);

// The dot products of kPanelRows rows with kTokens tokens, into y[token * y_stride + row].
template <int kTokens>
WS_INLINE void dot_tile(const float* panel, int64_t panel_stride, const float* const* x, int64_t first, int64_t count,
                        bool accumulate, float* y, int64_t y_stride) {
  Floats total[kTokens][kPanelRows] = {};
  const float* tokens[kTokens];
  WS_UNROLL for (int t = 0; t < kTokens; ++t) tokens[t] = x[t] + first;
  int64_t k = 0;
  do {
    Floats values[kTokens];
    WS_UNROLL for (int t = 0; t < kTokens; ++t) values[t] = load<Floats>(tokens[t] + k);
    WS_UNROLL for (int r = 0; r < kPanelRows; ++r) {
      Floats weights = load<Floats>(panel + r * panel_stride + k);
#if defined(WS_AVX512) || defined(WS_AVX2)
      asm("" : "+v"(weights));  // or the compiler may load them again for each token
#endif
      WS_UNROLL for (int t = 0; t < kTokens; ++t) total[t][r] += weights * values[t];
    }
  } while ((k += kLanes) < count);
  WS_UNROLL for (int t = 0; t < kTokens; ++t) {
    WS_UNROLL for (int r = 0; r < kPanelRows; r += 4) {
      const Float4 four = sums(total[t][r], total[t][r + 1], total[t][r + 2], total[t][r + 3]);
      store(y + t * y_stride + r, accumulate ? four + load<Float4>(y + t * y_stride + r) : four);
    }
  }
}

// The same for any number of tokens, over their columns `first` to `first + count - 1`.
template <int kStride>
void dot_panel(const float* panel, const float* const* x, int64_t tokens, int64_t first, int64_t count, float* y,
               int64_t y_stride) {
  static_assert(kTileTokens == 3);
  for (; tokens >= 3; tokens -= 3, x += 3, y += 3 * y_stride) {
    dot_tile<3>(panel, kStride, x, first, count, first > 0, y, y_stride);
  }
  if (tokens == 2) dot_tile<2>(panel, kStride, x, first, count, first > 0, y, y_stride);
  if (tokens == 1) dot_tile<1>(panel, kStride, x, first, count, first > 0, y, y_stride);
}

// A product, cut into tasks: each is a band of rows for a block of tokens.
class TiledProduct {
 public:
  TiledProduct(const Product& product, int64_t first_task)
      : first_task(first_task),
        product_(product),
        weight_(&product.projection->weight),
        is_gemv_(product.tokens <= weight_->format->gemv_tokens),
        band_(is_gemv_ ? kGemvRows : kGemmRows),
        bands_(ceil_div(weight_->rows, band_)),
        block_(round_up(ceil_div(product.tokens, ceil_div(product.tokens, kBlockTokens)), kTileTokens)),
        pass_(max<int64_t>(1, kGemvInputBytes / token_bytes())) {}

  int64_t tasks() const { return bands_ * ceil_div(product_.tokens, block_); }
  int64_t token_bytes() const { return ceil_div(weight_->width, kChunk) * kPlaneBytes; }
  int64_t plane_bytes() const { return is_gemv_ && weight_->format->quantize ? product_.tokens * token_bytes() : 0; }

  // Whether the other's planes are the ones that this needs, as with gate and up, or one token's experts.
  bool shares_planes(const TiledProduct& other) const {
    return plane_bytes() == other.plane_bytes() && weight_->format->quantize == other.weight_->format->quantize &&
           !memcmp(product_.x, other.product_.x, product_.tokens * sizeof *product_.x);
  }

  void quantize() const {
    for (int64_t t = 0; t < product_.tokens; ++t) {
      weight_->format->quantize(product_.x[t], weight_->width, planes + t * token_bytes());
    }
  }

  void run(int64_t task) const {
    const int64_t row = task % bands_ * band_, rows = min(band_, weight_->rows - row);
    const int64_t token = task / bands_ * block_, tokens = min(block_, product_.tokens - token);
    is_gemv_ ? gemv(row, rows) : gemm(row, rows, token, tokens);
    if (const Matrix& bias = product_.projection->bias; bias.format) {
      float values[kGemmRows];
      bias.format->decode(bias.row(product_.expert, 0), row, rows, values);
      for (int64_t t = token; t < token + tokens; ++t) {
        for (int64_t r = 0; r < rows; ++r) y(t)[row + r] += values[r];
      }
    }
  }

  int64_t first_task;
  uint8_t* planes = nullptr;

 private:
  float* y(int64_t token) const { return product_.y + token * product_.y_stride; }

  void gemv(int64_t row, int64_t rows) const {
    const void* x[kMaxGemvTokens];
    for (int64_t t = 0; t < product_.tokens; ++t) {
      x[t] = planes ? static_cast<const void*>(planes + t * token_bytes()) : product_.x[t];
    }
    const Row first = weight_->row(product_.expert, row);
    for (int64_t t = 0; t < product_.tokens; t += pass_) {
      const int64_t tokens = min(pass_, product_.tokens - t);
      weight_->format->gemv(
          {first, weight_->row_stride, rows, weight_->width, tokens, x + t, y(t) + row, product_.y_stride});
    }
  }

  void gemm(int64_t row, int64_t rows, int64_t token, int64_t tokens) const {
    alignas(kCacheLine) float panel[kPanelRows][kPanelStride], results[kBlockTokens][kGemmRows];
    for (int64_t first = 0; first < weight_->width; first += kPanelWidth) {
      const int64_t count = min<int64_t>(kPanelWidth, weight_->width - first);
      for (int64_t top = 0; top < rows; top += kPanelRows) {
        for (int r = 0; r < kPanelRows; ++r) {  // past the last row, it is that row again
          weight_->format->decode(weight_->row(product_.expert, row + min(top + r, rows - 1)), first, count, panel[r]);
        }
        dot_panel<kPanelStride>(panel[0], product_.x + token, tokens, first, count, results[0] + top, kGemmRows);
      }
    }
    for (int64_t t = 0; t < tokens; ++t) memcpy(y(token + t) + row, results[t], rows * sizeof(float));
  }

  Product product_;
  const Matrix* weight_;
  bool is_gemv_;
  int64_t band_, bands_, block_, pass_;
};

// Every product must have a token.
inline void multiply(Team& team, const Product* products, int64_t count) {
  const Buffer<TiledProduct> tiled(count);
  int64_t tasks = 0, plane_bytes = 0;
  for (int64_t i = 0; i < count; ++i) {
    new (&tiled[i]) TiledProduct(products[i], tasks);
    tasks += tiled[i].tasks();
    plane_bytes += tiled[i].plane_bytes();
  }

  const Buffer<uint8_t> planes(plane_bytes);
  const Buffer<const TiledProduct*> owners(count);
  int64_t distinct = 0;
  for (int64_t i = 0, used = 0; i < count; ++i) {
    if (!tiled[i].plane_bytes()) continue;
    if (!distinct || !tiled[i].shares_planes(*owners[distinct - 1])) {
      tiled[i].planes = planes + used;
      used += tiled[i].plane_bytes();
      owners[distinct++] = &tiled[i];
    }
    tiled[i].planes = owners[distinct - 1]->planes;
  }
  team.for_each(distinct, [&](int64_t i) { owners[i]->quantize(); });

  team.for_each(tasks, [&](int64_t task) {
    const TiledProduct* owner = tiled;
    for (int64_t left = count; left > 1; left -= left / 2) {
      if (owner[left / 2].first_task <= task) owner += left / 2;
    }
    owner->run(task - owner->first_task);
  });
}

}  // namespace ws::cpu
