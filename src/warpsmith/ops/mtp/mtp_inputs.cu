// The input of an MTP head, with its three norms. A block owns one residual stream of a token.
//
// `carry` has the hidden state of the last token in each page. The block of a page's first new token updates it, since
// no other block reads that entry.
#include "ops/batch_rows.cuh"
#include "ops/thread_group.cuh"

using namespace ws;

using Out = OUTPUT;
constexpr int kWidth = WIDTH, kPageTokens = PAGE_TOKENS, kStateWidth = STREAMS * kWidth;
constexpr bool kFinalNorm = FINAL_NORM;
static_assert(kPageTokens <= kWarp);

constexpr int kVec = 8;
using Vec = Vector<float, kVec>;
using Block = ThreadGroup<WARPS * kWarp, WARPS * kWarp>;

struct Norms {
  const float *embedding, *final, *hidden;
};

// The last row of the same sequence that lies in the same page. Whole warps call it.
WS_DEVICE int last_in_page(const BatchRows& rows, int row) {
  const bool in_page = rows.positions[row] % kPageTokens + lane_index() < kPageTokens;
  return row - 1 + warp_total(uint32(in_page && rows.has_later(row, lane_index())));
}

template <class Visit>
WS_DEVICE void for_each_column(Visit visit) {
  for (int column = threadIdx.x * kVec; column < kWidth; column += Block::kLanes * kVec) visit(column);
}

extern "C" __global__ void __launch_bounds__(Block::kLanes)
    mtp_inputs(const float* embedded, const float* hidden, float* carry, Norms norms, float epsilon, BatchRows batch,
               const int* page_table, int64 page_table_stride, Out* output) {
  pdl_wait_and_launch();
  const int row = blockIdx.x, position = batch.positions[row];
  const bool is_first = !batch.has_earlier(row, 1);
  const int* pages = page_table + batch.sequence(row) * page_table_stride;
  const auto offset = [](int64 row) { return row * kStateWidth + blockIdx.y * kWidth; };
  const auto carried = [&](int at) { return carry + offset(pages[at / kPageTokens]); };
  const auto final_weight = [&](int column) {
    return kFinalNorm ? Vec::load(norms.final + column) : Vec::of({1, 1, 1, 1, 1, 1, 1, 1});
  };
  const float* previous = position <= 0 ? nullptr
                          : !carry      ? hidden + offset(row)
                          : is_first    ? carried(position - 1)
                                        : hidden + offset(row - 1);
  embedded += offset(row);
  output += 2 * offset(row);

  float squares[3] = {};  // of the embedding, the state, and the state times the final norm's weight
  for_each_column([&](int column) {
    const Vec e = Vec::load(embedded + column), h = previous ? Vec::load(previous + column) : Vec{};
    const Vec final = final_weight(column);
#pragma unroll
    for (int i = 0; i < kVec; ++i) {
      const float values[3] = {e[i], h[i], h[i] * final[i]};
#pragma unroll
      for (int j = 0; j < 3; ++j) squares[j] = fmaf(values[j], values[j], squares[j]);
    }
  });
  const float mean = Block::sum(squares) * (1.0f / kWidth);
  const float e_factor = fast_rsqrt(shuffle(mean, 0) + epsilon),
              first = kFinalNorm ? fast_rsqrt(shuffle(mean, 1) + epsilon) : 1.0f;
  const float h_factor = first * fast_rsqrt(shuffle(mean, 2) * first * first + epsilon);

  const bool keeps = carry && hidden && position >= 0 && (is_first || position % kPageTokens == 0);
  const int kept_row = keeps ? last_in_page(batch, row) : 0;
  for_each_column([&](int column) {
    const Vec e = Vec::load(embedded + column), h = previous ? Vec::load(previous + column) : Vec{};
    const Vec e_weight = Vec::load(norms.embedding + column), h_weight = Vec::load(norms.hidden + offset(0) + column);
    const Vec final = final_weight(column);
    float left[kVec], right[kVec];
#pragma unroll
    for (int i = 0; i < kVec; ++i) {
      left[i] = e[i] * e_factor * e_weight[i];
      right[i] = h[i] * final[i] * h_factor * h_weight[i];
    }
    Vector<Out, kVec>::of(left).store(output + column);
    Vector<Out, kVec>::of(right).store(output + kWidth + column);
    if (keeps) Vec::load(hidden + offset(kept_row) + column).store(carried(position) + column);
  });
}
