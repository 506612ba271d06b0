// Vectors of the widest kind that the target has. Arithmetic on them is the compiler's vector extension, so only the
// few operations that it cannot express are written for each instruction set. Each has a plain version too.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(WS_PLAIN)
#define WS_ISA "plain"
#elif defined(__AVX512VNNI__) && defined(__AVX512BW__) && defined(__AVX512VL__) && defined(__AVX512DQ__)
#define WS_AVX512
#define WS_ISA "AVX-512 VNNI"
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define WS_AVX2
#define WS_ISA "AVX2"
#elif defined(__aarch64__)
#define WS_NEON
#define WS_ISA "NEON"
#else
#define WS_ISA "plain"
#endif

#if defined(WS_AVX512) || defined(WS_AVX2)
#include <immintrin.h>
#elif defined(WS_NEON)
#include <arm_neon.h>
#endif

#define WS_INLINE inline __attribute__((always_inline))
#define WS_UNROLL _Pragma("GCC unroll 16")

namespace ws::cpu {

#if defined(WS_AVX512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(WS_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(WS_NEON)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif
constexpr int kVectorBytes = 4 * kLanes, kCacheLine = 64;

template <class T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kCount * sizeof(T))));
};
template <class T, int kCount = kLanes>
using Vector = typename VectorOf<T, kCount>::Type;

using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Words = Vector<uint32_t>;  // also four bytes to a lane
using Bytes = Vector<uint8_t, kVectorBytes>;
using Byte16 = Vector<uint8_t, 16>;
using Float4 = Vector<float, 4>;
using Float8 = Vector<float, 8>;
using Int8 = Vector<int32_t, 8>;

template <class T>
constexpr T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
constexpr T max(T a, T b) {
  return a < b ? b : a;
}
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// ---- Memory and types. No address need be aligned.

template <class T>
WS_INLINE T load(const void* address) {
  T value;
  memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
WS_INLINE void store(void* address, T value) {
  memcpy(address, &value, sizeof value);
}

template <class To, class From>
WS_INLINE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&value);
}

WS_INLINE Floats broadcast(float value) { return value - Floats{}; }
WS_INLINE Floats to_floats(Words values) { return __builtin_convertvector(Ints(values), Floats); }
WS_INLINE Float8 to_float8(Int8 values) { return __builtin_convertvector(values, Float8); }

// `kCount` integers of one or two bytes, each in a lane of 32 bits.
template <class T, int kCount = kLanes>
WS_INLINE Vector<int32_t, kCount> load_widened(const void* address) {
  using Wide = Vector<int32_t, kCount>;
#if defined(WS_AVX512) || defined(WS_AVX2)  // GCC would convert each half of the vector apart
  constexpr bool kSigned = T(-1) < 0;
  if constexpr (kCount == 8 && sizeof(T) == 1) {
    const __m128i bytes = _mm_cvtsi64_si128(load<int64_t>(address));
    return Wide(kSigned ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
  } else if constexpr (kCount == 8 && !kSigned) {
    return Wide(_mm256_cvtepu16_epi32(load<__m128i>(address)));
  } else if constexpr (kCount == 16 && sizeof(T) == 1 && !kSigned) {
    return Wide(_mm512_cvtepu8_epi32(load<Vector<long long, kCount / 8>>(address)));
  } else if constexpr (kCount == 16 && !kSigned) {
    return Wide(_mm512_cvtepu16_epi32(load<Vector<long long, kCount / 4>>(address)));
  }
#endif
  return __builtin_convertvector(load<Vector<T, kCount>>(address), Wide);
}

// ---- FP16

WS_INLINE float half_to_float(uint16_t bits) {
#if defined(WS_AVX512) || defined(WS_AVX2)
  return _cvtsh_ss(bits);
#elif defined(WS_NEON)
  return bit_cast<__fp16>(bits);
#else
  const uint32_t size = bits & 0x7fff, exponent_bias = size >= 0x7c00 ? 224 : 112;
  const float value = size < 0x400 ? size * 0x1p-24f : bit_cast<float>((size << 13) + (exponent_bias << 23));
  return bits >> 15 ? -value : value;
#endif
}

WS_INLINE uint16_t float_to_half(float value) {
#if defined(WS_AVX512) || defined(WS_AVX2)
  return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(WS_NEON)
  return bit_cast<uint16_t>(__fp16(value));
#else
  const uint32_t sign = bit_cast<uint32_t>(value) >> 16 & 0x8000, size = bit_cast<uint32_t>(value) & 0x7fffffff;
  if (size >= 0x477ff000) return sign | (size > 0x7f800000 ? 0x7e00 : 0x7c00);
  // Subnormals are multiples of 2^-24, as are the floats just above 0.5: the sum does the rounding.
  if (size < 0x38800000) return sign | (bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) - 0x3f000000);
  return sign | (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
#endif
}

template <int kCount = kLanes>
WS_INLINE Vector<float, kCount> load_halves(const void* address) {
#if defined(WS_AVX512) || defined(WS_AVX2)
  if constexpr (kCount == 8) return _mm256_cvtph_ps(load<__m128i>(address));
  if constexpr (kCount == 16) return _mm512_cvtph_ps(load<Vector<long long, kCount / 4>>(address));
#elif defined(WS_NEON)
  if constexpr (kCount == 4) return vcvt_f32_f16(load<float16x4_t>(address));
#endif
  Vector<float, kCount> values;
  WS_UNROLL for (int i = 0; i < kCount; ++i) {
    values[i] = half_to_float(load<uint16_t>(static_cast<const uint16_t*>(address) + i));
  }
  return values;
}

// Two successive FP16 numbers, each in every lane.
WS_INLINE std::pair<Float8, Float8> broadcast_halves(const uint8_t* address) {
#if defined(WS_AVX512) || defined(WS_AVX2)
  const __m256 both = _mm256_cvtph_ps(_mm_set1_epi32(load<int32_t>(address)));
  return {_mm256_moveldup_ps(both), _mm256_movehdup_ps(both)};
#else
  return {half_to_float(load<uint16_t>(address)) - Float8{}, half_to_float(load<uint16_t>(address + 2)) - Float8{}};
#endif
}

// ---- Shuffles

template <int (*kSource)(int), class V, int... kIndex>
WS_INLINE V shuffle(V a, V b, std::integer_sequence<int, kIndex...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kSource(kIndex)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){kSource(kIndex)...});
#endif
}

// Element i of the result is element kSource(i) of a followed by b.
template <int (*kSource)(int), class V>
WS_INLINE V shuffle(V a, V b) {
  return shuffle<kSource>(a, b, std::make_integer_sequence<int, sizeof a / sizeof a[0]>());
}

template <int kFirst>
constexpr int every_other(int i) {
  return 2 * i + kFirst;
}

constexpr int zipped(int i) { return i / 2 + i % 2 * 16; }  // of two `Byte16`

template <int... kIndex>
constexpr Words lane_indices(std::integer_sequence<int, kIndex...>) {
  return Words{kIndex...};
}
constexpr Words kLaneIndex = lane_indices(std::make_integer_sequence<int, kLanes>());

// The values from `first` on, each repeated in kRepeats lanes.
template <int kRepeats>
WS_INLINE Floats repeat(Float8 values, int first) {
#if defined(WS_AVX512)
  return _mm512_permutexvar_ps(__m512i(kLaneIndex / kRepeats + first), _mm512_castps256_ps512(values));
#elif defined(WS_AVX2)
  return _mm256_permutevar8x32_ps(values, __m256i(kLaneIndex / kRepeats + first));
#else
  return Floats{values[first], values[first + 1 / kRepeats], values[first + 2 / kRepeats],
                values[first + 3 / kRepeats]};
#endif
}

// Each byte is an index under 16, and is replaced by that entry of the table.
WS_INLINE Byte16 look_up16(Byte16 table, Byte16 indices) {
#if defined(WS_AVX512) || defined(WS_AVX2)
  return Byte16(_mm_shuffle_epi8(__m128i(table), __m128i(indices)));
#elif defined(WS_NEON)
  return Byte16(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
#else
  for (int i = 0; i < 16; ++i) indices[i] = table[indices[i]];
  return indices;
#endif
}

WS_INLINE Words look_up(const uint8_t (&table)[16], Words indices) {
#if defined(WS_AVX512)
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(indices)));
#elif defined(WS_AVX2)
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(indices)));
#else
  return Words(look_up16(load<Byte16>(table), Byte16(indices)));
#endif
}

// ---- Sums

// Adds to each lane the products of its four unsigned bytes of `codes` with its four signed bytes of `digits`, for two
// such pairs. Codes have kBits bits. With more than 6, digits must fit 7 bits, so that two products fit 16.
// A target may take a constant off every code, so only the difference of two results with equal digits has a meaning.
template <int kBits>
WS_INLINE Words dot_bytes(Words sums, const Words (&codes)[2], const Words (&digits)[2]) {
#if defined(WS_AVX512)
  const __m512i first = _mm512_dpbusd_epi32(__m512i(sums), __m512i(codes[0]), __m512i(digits[0]));
  return Words(_mm512_dpbusd_epi32(first, __m512i(codes[1]), __m512i(digits[1])));
#elif defined(WS_NEON) && defined(__ARM_FEATURE_DOTPROD)
  constexpr uint32_t kToSigned = kBits == 8 ? 0x80808080 : 0;
  const int32x4_t first = vdotq_s32(int32x4_t(sums), int8x16_t(codes[0] ^ kToSigned), int8x16_t(digits[0]));
  return Words(vdotq_s32(first, int8x16_t(codes[1] ^ kToSigned), int8x16_t(digits[1])));
#else
  using Shorts = Vector<int16_t, 2 * kLanes>;
#if defined(WS_AVX2)
  const auto products = [&](int i) { return Shorts(_mm256_maddubs_epi16(__m256i(codes[i]), __m256i(digits[i]))); };
  const auto add_pairs = [](Shorts x) { return Words(_mm256_madd_epi16(__m256i(x), _mm256_set1_epi16(1))); };
#else
  const auto products = [&](int i) {
    const Shorts even = Shorts(codes[i] & 0x00ff00ff), odd = Shorts(codes[i] >> 8 & 0x00ff00ff);
    return even * (Shorts(digits[i] << 8) >> 8) + odd * (Shorts(digits[i]) >> 8);
  };
  const auto add_pairs = [](Shorts x) { return Words((Ints(Words(x) << 16) >> 16) + (Ints(x) >> 16)); };
#endif
  if constexpr (kBits <= 6) return sums + add_pairs(products(0) + products(1));
  return sums + add_pairs(products(0)) + add_pairs(products(1));
#endif
}

// Combines the two halves of a vector until kLeft lanes are left.
template <int kLeft, class T, class V, class Combine>
WS_INLINE Vector<T, kLeft> fold(V values, Combine combine) {
  if constexpr (sizeof values == kLeft * sizeof(T)) {
    return values;
  } else {
    struct Halves {
      Vector<T, sizeof(V) / sizeof(T) / 2> low, high;
    };
    const Halves halves = bit_cast<Halves>(values);
    return fold<kLeft, T>(combine(halves.low, halves.high), combine);
  }
}

constexpr auto kAdd = [](auto a, auto b) { return a + b; };
constexpr auto kLarger = [](auto a, auto b) { return a < b ? b : a; };

// A vector with the same sum.
WS_INLINE Floats in_lanes(Float8 values) {
#if defined(WS_AVX512)
  return _mm512_zextps256_ps512(values);
#else
  return fold<kLanes, float>(values, kAdd);
#endif
}

template <class V, class Combine>
WS_INLINE auto reduce(V values, Combine combine) {
  const auto four = fold<4, decltype(+values[0])>(values, combine);
  return combine(combine(four[0], four[2]), combine(four[1], four[3]));
}

template <class V>
WS_INLINE float sum(V values) {
  return reduce(values, kAdd);
}

// Within each four lanes, as x86's `unpack` instructions: kSize elements of a, then as many of b, and so on.
template <int kSize, int kHalf>
constexpr int interleaved(int i) {
  return i / 4 * 4 + 2 * kHalf + i % 4 / (2 * kSize) + i % kSize + i / kSize % 2 * kLanes;
}

// The sum of each of four vectors, in half the instructions of four `sum`s.
WS_INLINE Float4 sums(Floats a, Floats b, Floats c, Floats d) {
  const Floats ab = shuffle<interleaved<1, 0>>(a, b) + shuffle<interleaved<1, 1>>(a, b);
  const Floats cd = shuffle<interleaved<1, 0>>(c, d) + shuffle<interleaved<1, 1>>(c, d);
  return fold<4, float>(shuffle<interleaved<2, 0>>(ab, cd) + shuffle<interleaved<2, 1>>(ab, cd), kAdd);
}

// ---- Numbers

// Adding this to a float of at most 2^22 rounds it to an integer, which then stands in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;

WS_INLINE Ints nearest_integers(Floats x) { return Ints(x + kRounder) - bit_cast<int32_t>(kRounder); }

// e^x to within 2e-7 of it. It is 0 below -87, stops growing at 88, and keeps NaN.
WS_INLINE Floats exp(Floats x) {
  const Floats bounded = x > 88.0f ? broadcast(88.0f) : x < -87.0f ? broadcast(-87.0f) : x;
  const Ints power = nearest_integers(bounded * 1.44269504f);
  const Floats n = to_floats(Words(power)), rest = bounded - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, in two
  Floats series = broadcast(1.0f / 5040);
  constexpr float kTerms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  WS_UNROLL for (const float term : kTerms) series = series * rest + term;
  return x < -87.0f ? Floats{} : series * Floats(Words(power + 127) << 23);
}

WS_INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(-x)); }
WS_INLINE float sigmoid(float x) { return 1.0f / (1.0f + __builtin_expf(-x)); }

}  // namespace ws::cpu
