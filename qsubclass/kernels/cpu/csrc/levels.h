// From codes to what they stand for. A kind of codes is a type, so that each gets its own tiles.
#pragma once

#include "simd.h"

namespace qsubclass {

// How the arithmetic reads a panel's codes.
struct Kind {
  int bits;
  int width;    // of the unsigned bytes that they become; 0 if their levels are no such bytes
  bool table;   // whether that takes a table
  bool halves;  // whether a step holds two groups
};

template <int Bits, int Width = Bits, bool Table = false, bool Halves = false>
struct Codes {
  static constexpr int kBits = Bits, kWidth = Width;
  static constexpr bool kTable = Table, kHalves = Halves;
};

inline Kind kind_of(int bits, const NumberType* type) {
  if (!type) return {bits, bits, false, false};
  const bool halves = type->group_size == 16;
  if (type->even || !type->width) return {bits, type->width, false, halves};
  // Few widths have tiles, since each takes long to compile.
  return {bits, halves ? 5 : type->width > bits + 2 ? 8 : bits + 2, true, halves};
}

// The same codes once `spell_out` has made them bytes.
inline Kind spelt_out(Kind kind) { return {8, kind.width < 5 ? 5 : kind.width, false, false}; }

// Calls body(Codes<...>) for a kind whose levels are bytes.
template <class Body>
QS_INLINE void with_codes(Kind kind, const Body& body) {
  if (kind.table && kind.halves) body(Codes<4, 5, true, true>{});
  else if (kind.table && kind.width == 8) body(Codes<4, 8, true>{});
  else if (kind.table)
    with_constant<2, 5>(kind.bits, [&](auto bits) { body(Codes<bits(), bits() + 2, true>{}); });
  else if (kind.halves && kind.bits == 6) body(Codes<6, 6, false, true>{});
  else if (kind.halves)
    with_constant<2, 3>(kind.bits, [&](auto bits) { body(Codes<bits(), bits(), false, true>{}); });
  else if (kind.bits == 8)
    with_constant<5, 8>(kind.width, [&](auto width) { body(Codes<8, width()>{}); });
  else with_constant<2, 6>(kind.bits, [&](auto bits) { body(Codes<bits()>{}); });
}

// Up to 32 bytes, in the form that the processor's byte shuffle wants.
class ByteTable {
 public:
  ByteTable() = default;
  explicit ByteTable(const uint8_t* bytes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      low_[lane] = load<uint32_t>(bytes + lane % 4 * 4);
      high_[lane] = load<uint32_t>(bytes + 16 + lane % 4 * 4);
    }
#if defined(QS_AVX512) || defined(QS_AVX2)
    high_ ^= low_;  // a shuffle ignores bit 4, so codes from 16 up also get a byte of `low_`
#endif
  }

  template <int Bits>
  QS_INLINE Words at(Words codes) const {
    if constexpr (Bits <= 4) return shuffle(low_, codes);
    else return shuffle(low_, codes) ^ shuffle(high_, (Words)((AllBytes)codes - 16));
  }

 private:
  typedef uint8_t AllBytes __attribute__((vector_size(4 * kLanes)));

  // An index from 128 up gives 0.
  static QS_INLINE Words shuffle(Words table, Words index) {
#if defined(QS_AVX512)
    return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)index);
#elif defined(QS_AVX2)
    return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)index);
#elif defined(QS_NEON)
    return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)index);
#else
    uint8_t bytes[17] = {}, places[16];
    store(bytes, table), store(places, index);
    for (uint8_t& place : places) place = bytes[place < 16 ? place : 16];
    return load<Words>(places);
#endif
  }

  Words low_, high_;
};

// The value of the E4M3 float in each lane's low byte. It makes no subnormal float, which is slow.
QS_INLINE Floats from_e4m3(Words bytes) {
  const Floats normal = (Floats)((bytes << 25 >> 5) + (120u << 23));
  const Floats subnormal = normal * 2.f - 0x1p-6f;  // the smaller just where the exponent is 0
  return (Floats)((Words)(subnormal < normal ? subnormal : normal) | bytes >> 7 << 31);
}

// The scales and offsets of a block of 16 rows of a number type: see layouts/cpu_blocked.py.
class BlockGrids {
 public:
  struct Grid {
    Floats scale, offset;  // a weight is level * scale - offset
  };

  BlockGrids(const NumberType& type, const void* scales, int64_t k, int64_t groups, int64_t block)
      : type_(type),
        floats_(static_cast<const char*>(scales) + block * 16 * type.row_bytes(k, groups)),
        bytes_(floats_ + 16 * type.float_count(k, groups) * size_of(type.floats)),
        groups_(groups) {}

  // Calls body(group, grid) for each group, with the rows from `lane` on.
  template <class Body>
  QS_INLINE void each(int lane, const Body& body) const {
    with_constant<0, int(ScaleCode::e8m0)>(int(type_.code), [&](auto code) {
      each_of<ScaleCode(code())>(lane, body);
    });
  }

 private:
  template <ScaleCode Code, class Body>
  QS_INLINE void each_of(int lane, const Body& body) const {
    const Dtype dtype = type_.floats;
    const bool has_offsets = type_.has_offsets;
    const char *floats = floats_ + lane * size_of(dtype), *bytes = bytes_ + lane;
    const int64_t run = Code == ScaleCode::floats ? 1
                        : type_.block > 0         ? type_.block / type_.group_size
                                                  : groups_;
    for (int64_t group = 0, groups = groups_; group < groups;) {
      Grid outer = {};
      if (Code != ScaleCode::e8m0) {
        outer.scale = load_floats(floats, dtype), floats += 16 * size_of(dtype);
        if (has_offsets) outer.offset = load_floats(floats, dtype), floats += 16 * size_of(dtype);
      }
      for (const int64_t end = group + run < groups ? group + run : groups; group < end; ++group) {
        body(group, under<Code>(outer, bytes));
        bytes += Code == ScaleCode::floats ? 0 : Code == ScaleCode::pairs ? 32 : 16;
      }
    }
  }

  template <ScaleCode Code>
  static QS_INLINE Grid under(Grid outer, const char* bytes) {
    if constexpr (Code == ScaleCode::floats) {
      return outer;
    } else if constexpr (Code == ScaleCode::integer) {
      return {to_floats(load_int8(bytes)) * outer.scale, Floats{}};
    } else if constexpr (Code == ScaleCode::shifted) {
      const Words byte = load_int8(bytes);
      const Floats scale = to_floats((Words)((Ints)byte >> 2)) * outer.scale;
      return {scale, to_floats(byte & 3) * scale};
    } else if constexpr (Code == ScaleCode::pairs) {
      return {to_floats(load_uint8(bytes)) * outer.scale,
              to_floats(load_uint8(bytes + 16)) * outer.offset};
    } else if constexpr (Code == ScaleCode::nibbles) {
      const Words byte = load_uint8(bytes);
      return {to_floats(byte & 15) * outer.scale, to_floats(byte >> 4) * outer.offset};
    } else if constexpr (Code == ScaleCode::e4m3) {
      return {from_e4m3(load_uint8(bytes)) * outer.scale, Floats{}};
    } else {
      const Words byte = load_uint8(bytes);
      return {(Floats)(byte == 0 ? splat(1u << 22) : byte << 23), Floats{}};
    }
  }

  const NumberType& type_;
  const char *floats_, *bytes_;
  int64_t groups_;
};

}  // namespace qsubclass
