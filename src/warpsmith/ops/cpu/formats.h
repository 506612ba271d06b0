// What the kernels ask of a format, written once for integer readers and once for those of floats.
#pragma once

#include "readers.h"

namespace ws::cpu {

// A place in the two planes of a weight.
struct Row {
  Plane codes, headers;
};

struct RowStride {
  int64_t codes, headers;  // bytes
};

WS_INLINE Row advance(Row row, RowStride stride, int64_t count = 1) {
  return {row.codes + count * stride.codes, row.headers + count * stride.headers};
}

constexpr int kGemvRows = 16, kMaxGemvTokens = 8;

// y[t * y_stride + r] = row r times x[t]. Each x is zero from `width` to the end of its chunk.
struct Gemv {
  Row first;
  RowStride stride;
  int64_t rows, width, tokens;
  const void* const* x;
  float* y;
  int64_t y_stride;
};

struct Format {
  // Weights `first` to `first + count - 1` of a row in FP32, then finite numbers up to a multiple of kLanes. It may
  // write on to the end of the chunk. Unless the format is dense, `first` is the start of one.
  void (*decode)(Row row, int64_t first, int64_t count, float* values);

  void (*gemv)(const Gemv& gemv);
  int64_t gemv_tokens;  // up to which it is quicker than `decode` and a GEMM

  // Makes the x that `gemv` takes, of kPlaneBytes a chunk, if that is not the floats themselves.
  void (*quantize)(const float* x, int64_t width, void* planes);
};

constexpr int kPlaneBytes = 1024;

// A core has too few misses in flight to fill its share of the memory bus, unless it asks this far ahead.
constexpr int kPrefetchBytes = 4096;

template <class Reader>
WS_INLINE void prefetch_ahead(Row chunk) {
  constexpr int kChunks = ceil_div(kPrefetchBytes, Reader::kCodeBytes + Reader::kHeaderBytes);
  const Row ahead = advance(chunk, {Reader::kCodeBytes, Reader::kHeaderBytes}, kChunks);
  WS_UNROLL for (int i = 0; i < Reader::kCodeBytes; i += kCacheLine) __builtin_prefetch(ahead.codes + i, 0, 2);
  WS_UNROLL for (int i = 0; i < Reader::kHeaderBytes; i += kCacheLine) __builtin_prefetch(ahead.headers + i, 0, 2);
}

// Finds the chunks of rows. A short last one is copied, so that readers need no bounds.
template <class Reader>
class Chunks {
 public:
  WS_INLINE explicit Chunks(int64_t width) : whole_(width / kChunk), blocks_(ceil_div(width % kChunk, Reader::kBlock)) {
    if (!blocks_) return;
    memset(codes_, 0, sizeof codes_);
    memset(headers_, 0x3c, sizeof headers_);  // in every format a scale that is finite, and not a slow subnormal
  }

  WS_INLINE int64_t count() const { return whole_ + (blocks_ > 0); }

  WS_INLINE Row at(Row row, int64_t index) {
    const Row chunk = advance(row, {Reader::kCodeBytes, Reader::kHeaderBytes}, index);
    prefetch_ahead<Reader>(chunk);
    return __builtin_expect(index < whole_, true) ? chunk : copy(chunk);
  }

 private:
  __attribute__((noinline)) Row copy(Row chunk) {
    memcpy(codes_, chunk.codes, blocks_ * Reader::kBlock * Reader::kCodeBytes / kChunk);
    if (Reader::kHeaderBytes) memcpy(headers_, chunk.headers, blocks_ * Reader::kBlock * Reader::kHeaderBytes / kChunk);
    return {codes_, headers_};
  }

  const int64_t whole_, blocks_;
  alignas(kCacheLine) uint8_t codes_[Reader::kCodeBytes];
  uint8_t headers_[max(Reader::kHeaderBytes, 1)];
};

template <class Reader>
WS_INLINE Row from_weight(Row row, int64_t first) {
  return {row.codes + first * Reader::kCodeBytes / kChunk, row.headers + first * Reader::kHeaderBytes / kChunk};
}

__attribute__((noinline)) inline void store_sums(const Floats (&totals)[kGemvRows], int64_t rows, float* y) {
  float all[kGemvRows];
  WS_UNROLL for (int r = 0; r < kGemvRows; r += 4)
      store(all + r, sums(totals[r], totals[r + 1], totals[r + 2], totals[r + 3]));
  rows == kGemvRows ? memcpy(y, all, sizeof all) : memcpy(y, all, rows * sizeof(float));
}

// ---- Integer formats
//
// The GEMV multiplies bytes. Each span of x becomes integers of 23 bits with a scale, and those are cut into three
// planes of signed digits. Two planes would not do: beside an outlier of 3,000 times, they would err 15 times as much
// as BF16. For codes of 8 bits a digit has 7, which keeps the sums in range and still errs half as much as BF16 there.

constexpr int kPlanes = 3;

template <int kBits>
constexpr int kDigitBits = kBits > 6 ? 7 : 8;

template <int kSpan>
struct alignas(kCacheLine) Planes {  // of one chunk
  static constexpr int kEights = kChunk / kSpan / 8;

  Words digits[kSteps][kPlanes][2];  // the most significant first, in the order of `Octets`
  Words zero[kSteps];                // what `dot` gives for weights of zero
  Float8 scale[kEights], sum[kEights];
};
static_assert(sizeof(Planes<16>) <= kPlaneBytes);

// Each lane's eight codes times its eight integers, by Horner's rule. It may wrap; less `zero` it does not.
template <int kBits>
WS_INLINE Words dot(const Octets& codes, const Words (&digits)[kPlanes][2]) {
  Words sums = {};
  WS_UNROLL for (int i = 0; i < kPlanes; ++i) sums = dot_bytes<kBits>(sums << kDigitBits<kBits>, codes.half, digits[i]);
  return sums;
}

// Formats that agree in these share their planes.
template <int kBits, int kZero, int kSpan, bool kAlternating>
void quantize(const float* x, int64_t width, void* out) {
  constexpr int kRadixBits = kDigitBits<kBits>, kHalf = 1 << (kRadixBits - 1);
  constexpr float kLargest = kRadixBits == 8 ? 0x1p22f - 1 : 63 << 14;
  for (auto* planes = static_cast<Planes<kSpan>*>(out); width > 0; width -= kChunk, x += kChunk, ++planes) {
    int32_t integers[kChunk];
    for (int span = 0; span < kChunk / kSpan; ++span) {
      const float* values = x + span * kSpan;
      Ints sizes = {};  // as integers, among which NaN is the largest
      Floats total = {};
      for (int i = 0; i < kSpan; i += kLanes) {
        sizes = kLarger(sizes, load<Ints>(values + i) & 0x7fffffff);
        total += load<Floats>(values + i);
      }
      const float size = bit_cast<float>(reduce(sizes, kLarger)), factor = size < 1e-30f ? 0 : kLargest / size;
      for (int i = 0; i < kSpan; i += kLanes) {
        store(integers + span * kSpan + i, nearest_integers(load<Floats>(values + i) * factor));
      }
      planes->scale[span / 8][span % 8] = size * (1 / kLargest);
      planes->sum[span / 8][span % 8] = sum(total);
    }

    for (int plane = kPlanes - 1; plane >= 0; --plane) {
      int8_t digits[kChunk];
      for (int i = 0; i < kChunk; ++i) {
        digits[i] = (integers[i] + kHalf & 2 * kHalf - 1) - kHalf;
        integers[i] = integers[i] + kHalf >> kRadixBits;
      }
      for (int step = 0; step < kSteps; ++step) {
        store(planes->digits[step][plane], octets_of<kAlternating>(digits + step * kStep));
      }
    }
    const Words zeros = Words{} + kZero * 0x01010101u;
    for (int step = 0; step < kSteps; ++step) planes->zero[step] = dot<kBits>({zeros, zeros}, planes->digits[step]);
  }
}

// A chunk is unpacked once for all tokens. Each token's arithmetic is that of a call of its own, bit for bit.
template <class Reader>
void integer_gemv(const Gemv& gemv) {
  using Input = Planes<Reader::kSpan>;
  constexpr int kSpanLanes = Reader::kSpan / 8, kStepsPerEight = kSteps / Input::kEights;
  const auto [first, stride, rows, width, tokens, inputs, y, y_stride] = gemv;
  Chunks<Reader> chunks(width);
  Floats totals[kMaxGemvTokens][kGemvRows];
  for (int64_t t = 0; t < tokens; ++t) {
    WS_UNROLL for (Floats& total : totals[t]) total = Floats{};
  }

  for (int64_t r = 0; r < rows; ++r) {
    const Row row = advance(first, stride, r);
    for (int64_t index = 0; index < chunks.count(); ++index) {
      const auto [codes, headers] = chunks.at(row, index);
      Affine affine[Input::kEights];
      Octets octets[kSteps];
      WS_UNROLL for (int i = 0; i < Input::kEights; ++i) affine[i] = Reader::affine(headers, i);
      WS_UNROLL for (int step = 0; step < kSteps; ++step) octets[step] = Reader::octets(codes, headers, step);

      int64_t t = 0;
      do {  // y += scale * x.scale * (code - zero) . x.digits + offset * x.sum
        const Input& x = static_cast<const Input*>(inputs[t])[index];
        Floats total = {};
        WS_UNROLL for (int eight = 0; eight < Input::kEights; ++eight) {
          if constexpr (Reader::kOffset) {
            const Floats offsets = in_lanes(affine[eight].offset * x.sum[eight]);
            total = eight ? total + offsets : offsets;
          }
          const Float8 scale = affine[eight].scale * x.scale[eight];
          WS_UNROLL for (int i = 0; i < kStepsPerEight; ++i) {
            const int step = eight * kStepsPerEight + i;
            Words sums = dot<Reader::kBits>(octets[step], x.digits[step]);
            if constexpr (Reader::kZero != 0) sums -= x.zero[step];
            total += to_floats(sums) * repeat<kSpanLanes>(scale, i * kLanes / kSpanLanes);
          }
        }
        totals[t][r] += total;
      } while (++t < tokens);
    }
  }
  for (int64_t t = 0; t < tokens; ++t) store_sums(totals[t], rows, y + t * y_stride);
}

// Byte i of the first or the second 16 weights of each 32, from the halves of their octets.
template <bool kAlternating, int kSecond>
constexpr int in_order(int i) {
  const int weight = 16 * kSecond + i % 16, octet = i / 16 * 4 + weight / 8, place = weight % 8;
  return 4 * octet + (kAlternating ? place / 2 + place % 2 * kVectorBytes : place % 4 + place / 4 * kVectorBytes);
}

template <class Reader>
void integer_decode(Row row, int64_t first, int64_t count, float* values) {
  constexpr int kSpans = kChunk / Reader::kSpan;
  Chunks<Reader> chunks(count);
  row = from_weight<Reader>(row, first);
  for (int64_t index = 0; index < chunks.count(); ++index, values += kChunk) {
    const auto [codes, headers] = chunks.at(row, index);
    alignas(kCacheLine) float scales[kSpans], offsets[kSpans];
    WS_UNROLL for (int i = 0; i < kSpans / 8; ++i) {
      const auto [scale, offset] = Reader::affine(headers, i);
      store(scales + 8 * i, scale);
      store(offsets + 8 * i, Reader::kOffset ? offset : scale * -float{Reader::kZero});  // exact: it is a power of two
    }
    alignas(kCacheLine) uint8_t bytes[2][kChunk / 2];
    WS_UNROLL for (int step = 0; step < kSteps; ++step) {
      const Octets octets = Reader::octets(codes, headers, step);
      const Bytes a = Bytes(octets.half[0]), b = Bytes(octets.half[1]);
      store(bytes[0] + step * kVectorBytes, shuffle<in_order<Reader::kAlternating, 0>>(a, b));
      store(bytes[1] + step * kVectorBytes, shuffle<in_order<Reader::kAlternating, 1>>(a, b));
    }
    asm("" : "+m"(bytes), "+m"(scales), "+m"(offsets));  // loads spread these more cheaply than shuffles would
    WS_UNROLL for (int i = 0; i < kChunk; i += kLanes) {
      const Floats code = to_floats(Words(load_widened<uint8_t>(bytes[i / 16 % 2] + i / 32 * 16 + i % 16)));
      store(values + i, code * scales[i / Reader::kSpan] + offsets[i / Reader::kSpan]);
    }
  }
}

template <class R>
constexpr Format kIntegerFormat = {integer_decode<R>, integer_gemv<R>, kMaxGemvTokens,
                                   quantize<max(R::kBits, 6), R::kZero, R::kSpan, R::kAlternating>};

// ---- Formats of floats

// The last `count` weights of a row, which are fewer than kLanes, then zeros. Only dense rows end so.
template <class Reader>
Floats last_floats(Plane codes, int64_t first, int64_t count) {
  constexpr int kBytes = Reader::kCodeBytes / kChunk;
  uint8_t rest[kLanes * kBytes] = {};
  memcpy(rest, codes + first * kBytes, count * kBytes);
  return Reader::floats(rest, rest, 0);
}

template <class Reader>
void float_gemv(const Gemv& gemv) {
  constexpr int kBytes = Reader::kCodeBytes / kChunk;
  const auto [first, stride, rows, width, tokens, inputs, y, y_stride] = gemv;
  for (int64_t t = 0; t < tokens; ++t) {
    const float* x = static_cast<const float*>(inputs[t]);
    Floats totals[kGemvRows] = {};
    for (int64_t r = 0; r < rows; ++r) {
      const Row row = advance(first, stride, r);
      const auto product = [&](int64_t i) { return Reader::floats(row.codes, row.headers, i) * load<Floats>(x + i); };
      Floats total[4] = {};
      int64_t i = 0;
      for (; i + 4 * kLanes <= width; i += 4 * kLanes) {
        WS_UNROLL for (int line = 0; line < 4 * kLanes * kBytes; line += kCacheLine) {
          __builtin_prefetch(row.codes + i * kBytes + line + kPrefetchBytes, 0, 2);
        }
        total[0] += product(i), total[1] += product(i + kLanes);
        total[2] += product(i + 2 * kLanes), total[3] += product(i + 3 * kLanes);
      }
      totals[r] = total[0] + total[1] + (total[2] + total[3]);
      for (; i + kLanes <= width; i += kLanes) totals[r] += product(i);
      if (i < width) totals[r] += last_floats<Reader>(row.codes, i, width - i) * load<Floats>(x + i);
    }
    store_sums(totals, rows, y + t * y_stride);
  }
}

template <class Reader>
void float_decode(Row row, int64_t first, int64_t count, float* values) {
  const auto [codes, headers] = from_weight<Reader>(row, first);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    __builtin_prefetch(codes + i * (Reader::kCodeBytes / kChunk) + kPrefetchBytes, 0, 2);
    store(values + i, Reader::floats(codes, headers, i));
  }
  if (i < count) store(values + i, last_floats<Reader>(codes, i, count - i));
}

template <class Reader>
constexpr Format kFloatFormat = {float_decode<Reader>, float_gemv<Reader>, 2, nullptr};

// ---- Caches, which are F32, F16 or BF16

inline int64_t dense_bytes(const Format* format) { return format == &kFloatFormat<F32> ? 4 : 2; }

inline void encode_dense(const Format* format, const float* values, int64_t count, uint8_t* out) {
  if (format == &kFloatFormat<F32>) {
    memcpy(out, values, count * sizeof(float));
  } else if (format == &kFloatFormat<F16>) {
    for (int64_t i = 0; i < count; ++i) store(out + 2 * i, float_to_half(values[i]));
  } else {
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t bits = bit_cast<uint32_t>(values[i]);
      store<uint16_t>(out + 2 * i, values[i] != values[i] ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    }
  }
}

}  // namespace ws::cpu
