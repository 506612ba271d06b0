// A format that has no reader in `readers.h`, read through its GPU reader, which must be `Packed`. That gives eight
// codes at a time, so such a format is several times slower than the others.
#include "formats/readers.cuh"
#include "ops/cpu/formats.h"

namespace ws {

template <class Packed>
struct DeviceReader;

template <class Format, class Codes>
struct DeviceReader<Packed<Format, Codes>> {
  using Header = typename Format::Header;
  static constexpr int kVec = Format::kVec, kBlock = kVec * Format::kBlockVecs, kSpan = Format::kSpan;
  static constexpr int kCodeBytes = cpu::kChunk / kVec * sizeof(Codes);
  static constexpr int kHeaderBytes = cpu::kChunk / kBlock * sizeof(Header);
  static constexpr int kBits = Format::kBits, kZero = Format::kZero;
  static constexpr bool kOffset = Format::kOffset, kAlternating = false;

  WS_INLINE static cpu::Octets octets(cpu::Plane codes, cpu::Plane headers, int step) {
    Octet all[cpu::kLanes];
    for (int lane = 0, weight = step * cpu::kStep; lane < cpu::kLanes; weight += kVec) {
      const Format format = format_at(headers, weight);
      const Codes vec = cpu::load<Codes>(codes + weight / kVec * sizeof(Codes));
      WS_UNROLL for (int i = 0; i < kVec / 8; ++i) all[lane++] = format.octet(vec, i);
    }
    return cpu::octets_of(all);
  }

  WS_INLINE static cpu::Affine affine(cpu::Plane headers, int eight) {
    cpu::Affine all;
    WS_UNROLL for (int i = 0, weight = 8 * eight * kSpan; i < 8; ++i, weight += kSpan) {
      const Affine one = format_at(headers, weight).affine(weight % kVec / kSpan);
      all.scale[i] = one.scale, all.offset[i] = one.offset;
    }
    return all;
  }

  WS_INLINE static Format format_at(cpu::Plane headers, int weight) {
    return Format::of(reinterpret_cast<const Header*>(headers)[weight / kBlock], weight % kBlock / kVec);
  }
};

extern "C" __attribute__((visibility("default"))) const cpu::Format format = cpu::kIntegerFormat<DeviceReader<READER>>;

}  // namespace ws
