// The integer dot product: in every 32-bit lane, four unsigned codes times four int8 inputs.
//
//   sums = Dot::add(sums, Dot::codes(a), Dot::inputs(b))   adds sum((a - kShift) * b)
//
// `inputs` loads a vector of them; `broadcast<Uses>` puts the same four in every lane.
// A kNarrow product sums in 16-bit lanes: start it at 0 and `widen` it after at most kAdds adds.
// A kSplit product reads a step's 32 inputs as 16-bit values: the even ones, then the odd ones.
#pragma once

#include "simd.h"

namespace qsubclass {

struct PlainDot {
  static constexpr bool kNarrow = false, kSplit = false;
  static constexpr int kShift = 0, kAdds = 8;
  static QS_INLINE Words codes(Words bytes) { return bytes; }
  static QS_INLINE Words inputs(const char* x) { return load<Words>(x); }
  template <int Uses>
  static QS_INLINE Words broadcast(const char* x) {
    return splat(load<uint32_t>(x));
  }
  static QS_INLINE Words widen(Words sums) { return sums; }
  static QS_INLINE Words settled(Words sums) { return sums; }
};

// With the intrinsic for vpdpbusd, GCC copies every accumulator and spills a full tile.
#if defined(QS_AVX512) && !defined(QS_AVX512_BW)

template <int Bits>
struct Dot : PlainDot {
  // For a single use, the instruction's own broadcast saves a load.
  template <int Uses>
  static QS_INLINE auto broadcast(const char* x) {
    if constexpr (Uses == 1) return reinterpret_cast<const uint32_t*>(x);
    else return PlainDot::broadcast<Uses>(x);
  }
  static QS_INLINE Words add(Words sums, Words codes, const uint32_t* inputs) {
    asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(codes), "m"(*inputs));
    return sums;
  }
  static QS_INLINE Words add(Words sums, Words codes, Words inputs) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(inputs));
    return sums;
  }
};

#elif defined(QS_AVX_VNNI)

template <int Bits>
struct Dot : PlainDot {
  static QS_INLINE Words add(Words sums, Words codes, Words inputs) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(inputs));
    return sums;
  }
};

#elif defined(QS_NEON)

template <int Bits>
struct Dot : PlainDot {
  static constexpr int kShift = Bits == 8 ? 128 : 0;  // sdot reads both sides as signed
  static QS_INLINE Words codes(Words bytes) { return Bits == 8 ? bytes ^ 0x80808080u : bytes; }
  static QS_INLINE Words add(Words sums, Words codes, Words inputs) {
    return (Words)vdotq_s32((int32x4_t)sums, (int8x16_t)codes, (int8x16_t)inputs);
  }
};

#else

// Stops the compiler from regrouping a chain of sums, which costs more registers than exist.
QS_INLINE Words pinned(Words sums) {
#if defined(__x86_64__)
  asm("" : "+v"(sums));
#endif
  return sums;
}

// In every 32-bit lane, the sum of its two signed 16-bit products.
QS_INLINE Words multiply_pairs(Shorts a, Shorts b) {
#if defined(QS_AVX512)
  return (Words)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(QS_AVX2)
  return (Words)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__SSE2__)
  return (Words)_mm_madd_epi16((__m128i)a, (__m128i)b);  // every x86-64 CPU has it
#else
  const Words products = (Words)(a * b);  // a byte times a byte fits
  return (Words)(((Ints)(products << 16) >> 16) + ((Ints)products >> 16));
#endif
}

// A vector of a split row's even inputs, or of its odd ones. The widest spans two steps.
QS_INLINE Shorts alternate(const char* x) {
#if defined(QS_AVX512)
  const __m512i first = _mm512_castsi256_si512(load<__m256i>(x));
  return (Shorts)_mm512_inserti64x4(first, load<__m256i>(x + 64), 1);
#else
  return load<Shorts>(x);
#endif
}

// Widens both sides to 16 bits, so that no value saturates.
struct WideDot : PlainDot {
  static constexpr bool kSplit = true;
  struct Split {
    Shorts even, odd;
  };
  static QS_INLINE Split codes(Words bytes) {
    return {(Shorts)((UnsignedShorts)bytes & 0xff), (Shorts)((UnsignedShorts)bytes >> 8)};
  }
  static QS_INLINE Split inputs(const char* x) { return {alternate(x), alternate(x + 32)}; }
  template <int Uses>
  static QS_INLINE Split broadcast(const char* x) {
    return {(Shorts)splat(load<uint32_t>(x)), (Shorts)splat(load<uint32_t>(x + 32))};
  }
  static QS_INLINE Words add(Words sums, Split codes, Split inputs) {
    sums = pinned(sums + multiply_pairs(codes.even, inputs.even));
    return pinned(sums + multiply_pairs(codes.odd, inputs.odd));
  }
};

#if defined(QS_AVX512) || defined(QS_AVX2)

// An add brings a 16-bit lane two products of a code and at most 128.
template <int Bits>
struct Dot : PlainDot {
  static constexpr bool kNarrow = true;
  static constexpr int kAdds = Bits <= 4 ? 8 : 128 >> Bits;
  static_assert(kAdds * 2 * ((1 << Bits) - 1) * 128 <= INT16_MAX);
  static QS_INLINE Words add(Words sums, Words codes, Words inputs) {
#if defined(QS_AVX512)
    const auto pairs = (UnsignedShorts)_mm512_maddubs_epi16((__m512i)codes, (__m512i)inputs);
#else
    const auto pairs = (UnsignedShorts)_mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs);
#endif
    return pinned((Words)((UnsignedShorts)sums + pairs));
  }
  static QS_INLINE Words widen(Words sums) { return multiply_pairs((Shorts)sums, Shorts{} + 1); }
  static QS_INLINE Words settled(Words sums) { return pinned(sums); }
};

template <>
struct Dot<8> : WideDot {};

#else

template <int Bits>
struct Dot : WideDot {};

#endif
#endif

// Adds to every 32-bit lane its two products of signed 16-bit values.
QS_INLINE Words add_pairs(Words sums, Words a, Words b) {
#if defined(QS_AVX512) && !defined(QS_AVX512_BW)
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
#elif defined(QS_AVX_VNNI)
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
  return sums;
#elif defined(QS_AVX512) || defined(QS_AVX2)
  Words products;  // with intrinsics, GCC spills a full tile
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sums), "=v"(products) : "v"(a), "v"(b));
  return sums;
#else
  const auto high = [](Words x) { return (Words)((Ints)x >> 16); };
  return sums + high(a) * high(b) + high(a << 16) * high(b << 16);
#endif
}

}  // namespace qsubclass
