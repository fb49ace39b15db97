// Vector types and conversions. Arithmetic uses the vector operators of GCC and Clang; this file
// and dot.h hold the few operations that need a particular instruction.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "kernels.h"

#if defined(QS_AVX_VNNI)
#define QS_AVX2  // but for its dot product
#elif defined(QS_AVX512_BW)
#define QS_AVX512  // likewise
#endif

#if defined(QS_AVX512) || defined(QS_AVX2)
#include <immintrin.h>
#elif defined(QS_NEON)
#include <arm_neon.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

#define QS_INLINE inline __attribute__((always_inline))
#define QS_UNROLLED _Pragma("GCC unroll 16") for  // so that arrays of vectors become registers
#ifdef __clang__
#define QS_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define QS_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, decltype(+a){__VA_ARGS__})
#endif

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "packed words are read as bytes");

namespace qsubclass {

// 32-bit lanes in a vector, and the register tile: input rows by vectors of outputs.
#if defined(QS_AVX512_BW)
constexpr int kLanes = 16, kTileVectors = 4, kFloatRows = 6, kIntegerRows = 5;
#elif defined(QS_AVX512)
constexpr int kLanes = 16, kTileVectors = 4, kFloatRows = 6, kIntegerRows = 6;
#elif defined(QS_AVX_VNNI)
constexpr int kLanes = 8, kTileVectors = 2, kFloatRows = 6, kIntegerRows = 5;
#elif defined(QS_AVX2)
constexpr int kLanes = 8, kTileVectors = 2, kFloatRows = 6, kIntegerRows = 4;
#elif defined(QS_NEON)
constexpr int kLanes = 4, kTileVectors = 4, kFloatRows = 5, kIntegerRows = 5;
#else
constexpr int kLanes = 4, kTileVectors = 4, kFloatRows = 2, kIntegerRows = 2;
#endif

constexpr int kLineBytes = 64;

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));  // sums wrap, by design
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

// Calls body(constant) with the compile-time constant in [Low, High] that equals `value`.
template <int Low, int High, class Body>
QS_INLINE void with_constant(int value, const Body& body) {
  if constexpr (Low < High)
    if (value != Low) return with_constant<Low + 1, High>(value, body);
  body(std::integral_constant<int, Low>{});
}

template <class Body>
QS_INLINE void with_dtype(Dtype dtype, const Body& body) {
  if (dtype == Dtype::float32) body(std::integral_constant<Dtype, Dtype::float32>{});
  else if (dtype == Dtype::bfloat16) body(std::integral_constant<Dtype, Dtype::bfloat16>{});
  else body(std::integral_constant<Dtype, Dtype::float16>{});
}

template <class T>
QS_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
QS_INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// The address may lie past the end of an array, where pointer arithmetic is undefined.
QS_INLINE void prefetch(const void* base, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes));
}

QS_INLINE void prefetch_range(const void* base, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += kLineBytes) prefetch(base, i);
}

// Walks through memory, `stride` bytes a call.
class Prefetcher {
 public:
  Prefetcher(const void* base, int64_t bytes, int64_t stride)
      : at_(reinterpret_cast<uintptr_t>(base) + bytes), stride_(stride) {}
  QS_INLINE void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(at_));
    at_ += stride_;
  }

 private:
  uintptr_t at_, stride_;
};

QS_INLINE Floats splat(float value) { return value - Floats{}; }
QS_INLINE Words splat(uint32_t value) { return value + Words{}; }
QS_INLINE Floats to_floats(Words value) { return __builtin_convertvector((Ints)value, Floats); }

// Rounds half to even. Needs |value| <= 2^23.
QS_INLINE Ints round_to_ints(Floats value) {
#if defined(QS_AVX512)
  return (Ints)_mm512_cvtps_epi32(value);
#elif defined(QS_AVX2)
  return (Ints)_mm256_cvtps_epi32(value);
#else
  const Floats shift = (Floats)(((Words)value & 0x80000000u) | 0x4b000000u);  // +-2^23
  return __builtin_convertvector((value + shift) - shift, Ints);
#endif
}

template <int Distance, class Combine, int... Lane>
QS_INLINE int32_t fold(Ints value, Combine combine, std::integer_sequence<int, Lane...> lanes) {
  value = combine(value, QS_SHUFFLE(value, value, (Lane ^ Distance)...));
  if constexpr (Distance == 1) return value[0];
  else return fold<Distance / 2>(value, combine, lanes);
}

QS_INLINE Ints larger(Ints a, Ints b) { return a > b ? a : b; }

QS_INLINE int32_t lane_max(Ints value) {
  const auto max = [](Ints a, Ints b) { return larger(a, b); };
  return fold<kLanes / 2>(value, max, std::make_integer_sequence<int, kLanes>{});
}

QS_INLINE uint32_t lane_sum(Words value) {
  const auto add = [](Ints a, Ints b) { return (Ints)((Words)a + (Words)b); };
  return fold<kLanes / 2>((Ints)value, add, std::make_integer_sequence<int, kLanes>{});
}

QS_INLINE float float_sum(Floats value) {
  const auto add = [](Ints a, Ints b) { return (Ints)((Floats)a + (Floats)b); };
  const int32_t bits =
      fold<kLanes / 2>((Ints)value, add, std::make_integer_sequence<int, kLanes>{});
  return load<float>(&bits);
}

QS_INLINE float float_max(Floats value) {
  const auto max = [](Ints a, Ints b) { return (Floats)a > (Floats)b ? a : b; };
  const int32_t bits =
      fold<kLanes / 2>((Ints)value, max, std::make_integer_sequence<int, kLanes>{});
  return load<float>(&bits);
}

QS_INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

// Transposes the squares of side 2 * Distance, taken as 2 x 2 blocks, and then the smaller ones.
// Within 128 bits it interleaves instead, which takes one instruction a vector everywhere.
template <int Distance, int... Lane>
QS_INLINE void transpose(Floats (&v)[kLanes], std::integer_sequence<int, Lane...> lanes) {
  QS_UNROLLED (int i = 0; i < kLanes; ++i) {
    if (i & Distance) continue;
    const Ints a = (Ints)v[i], b = (Ints)v[i + Distance];
    if constexpr (Distance >= 4) {
      v[i] = (Floats)QS_SHUFFLE(a, b, (Lane & Distance ? kLanes + Lane - Distance : Lane)...);
      v[i + Distance] =
          (Floats)QS_SHUFFLE(a, b, (Lane & Distance ? kLanes + Lane : Lane + Distance)...);
    } else {
      v[i] = (Floats)QS_SHUFFLE(a, b, (Lane % 2 * kLanes + Lane / 4 * 4 + Lane % 4 / 2)...);
      v[i + Distance] =
          (Floats)QS_SHUFFLE(a, b, (Lane % 2 * kLanes + Lane / 4 * 4 + Lane % 4 / 2 + 2)...);
    }
  }
  if constexpr (Distance > 1) transpose<Distance / 2>(v, lanes);
}

QS_INLINE void transpose(Floats (&v)[kLanes]) {
  transpose<kLanes / 2>(v, std::make_integer_sequence<int, kLanes>{});
}

// table[index] in each lane.
QS_INLINE Floats gather(const float* table, Words index) {
#if defined(QS_AVX512)
  return _mm512_i32gather_ps((__m512i)index, table, 4);
#elif defined(QS_AVX2)
  return _mm256_i32gather_ps(table, (__m256i)index, 4);
#else
  return Floats{table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
#endif
}

// The same for a table of 16, by each index's low four bits.
QS_INLINE Floats gather_of_16(const float* table, Words index) {
#if defined(QS_AVX512)
  return _mm512_permutexvar_ps((__m512i)index, load<__m512>(table));
#elif defined(QS_AVX2)
  const __m256 low = _mm256_permutevar8x32_ps(load<__m256>(table), (__m256i)index);
  const __m256 high = _mm256_permutevar8x32_ps(load<__m256>(table + 8), (__m256i)index);
  return _mm256_blendv_ps(low, high, (__m256)(index << 28));
#else
  return gather(table, index & 15);
#endif
}

// Widening loads and narrowing stores. A stored value must fit its narrow type.
#if defined(QS_AVX512)

QS_INLINE Words load_int8(const void* p) { return (Words)_mm512_cvtepi8_epi32(load<__m128i>(p)); }
QS_INLINE Words load_uint8(const void* p) { return (Words)_mm512_cvtepu8_epi32(load<__m128i>(p)); }
QS_INLINE Words load_uint16(const void* p) {
  return (Words)_mm512_cvtepu16_epi32(load<__m256i>(p));
}
QS_INLINE Floats load_float16(const void* p) { return _mm512_cvtph_ps(load<__m256i>(p)); }
QS_INLINE void store_int8(void* p, Ints v) { store(p, _mm512_cvtepi32_epi8((__m512i)v)); }
QS_INLINE void store_float16(void* p, Floats v) { store(p, _mm512_cvtps_ph(v, 0)); }

#elif defined(QS_AVX2)

QS_INLINE Words load_int8(const void* p) {
  return (Words)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(p)));
}
QS_INLINE Words load_uint8(const void* p) {
  return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(p)));
}
QS_INLINE Words load_uint16(const void* p) {
  return (Words)_mm256_cvtepu16_epi32(load<__m128i>(p));
}
QS_INLINE Floats load_float16(const void* p) { return _mm256_cvtph_ps(load<__m128i>(p)); }
QS_INLINE void store_int8(void* p, Ints v) {
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
  store(p, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}
QS_INLINE void store_float16(void* p, Floats v) { store(p, _mm256_cvtps_ph(v, 0)); }

#else

QS_INLINE Words load_uint8(const void* p) { return __builtin_convertvector(load<Bytes>(p), Words); }
QS_INLINE Words load_int8(const void* p) { return (Words)((Ints)(load_uint8(p) << 24) >> 24); }
QS_INLINE Words load_uint16(const void* p) {
  return __builtin_convertvector(load<Halves>(p), Words);
}
QS_INLINE void store_int8(void* p, Ints v) { store(p, __builtin_convertvector(v, Bytes)); }

#if defined(QS_NEON)

QS_INLINE Floats load_float16(const void* p) { return (Floats)vcvt_f32_f16(load<float16x4_t>(p)); }
QS_INLINE void store_float16(void* p, Floats v) { store(p, vcvt_f16_f32((float32x4_t)v)); }

#else

QS_INLINE Floats load_float16(const void* p) {
  const Words half = load_uint16(p), size = half & 0x7fff;
  const Words subnormal = (Words)(to_floats(size) * 0x1p-24f);
  const Words normal = (size << 13) + (112u << 23), special = (size << 13) | 0x7f800000;
  const Words value = size < 0x400 ? subnormal : size < 0x7c00 ? normal : special;
  return (Floats)(value | (half & 0x8000) << 16);
}

QS_INLINE void store_float16(void* p, Floats v) {
  const Words size = (Words)v & 0x7fffffff;
  const Words subnormal = (Words)((Floats)size + 0.5f) - 0x3f000000;  // 0.5 has an ulp of 2^-24
  const Words normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Words special = size > 0x7f800000 ? splat(0x7e00u) : splat(0x7c00u);
  const Words half = size < (113u << 23) ? subnormal : size < (143u << 23) ? normal : special;
  store(p, __builtin_convertvector(half | ((Words)v >> 16 & 0x8000), Halves));
}

#endif
#endif

QS_INLINE Floats load_floats(const void* from, Dtype dtype) {
  if (dtype == Dtype::float16) return load_float16(from);
  if (dtype == Dtype::bfloat16) return (Floats)(load_uint16(from) << 16);
  return load<Floats>(from);
}

QS_INLINE void store_floats(void* to, Dtype dtype, Floats value) {
  if (dtype == Dtype::float32) return store(to, value);
  if (dtype == Dtype::float16) return store_float16(to, value);
  const Words bits = (Words)value, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store(to, __builtin_convertvector(value == value ? rounded : splat(0x7fc0u), Halves));
}

// The same for the first `count` lanes, touching no memory beyond them; other lanes load as 0.
QS_INLINE Floats load_some(const void* from, Dtype dtype, int64_t count) {
  if (count >= kLanes) return load_floats(from, dtype);
  char buffer[sizeof(Floats)] = {};
  std::memcpy(buffer, from, count * size_of(dtype));
  return load_floats(buffer, dtype);
}

QS_INLINE void store_some(void* to, Dtype dtype, int64_t count, Floats value) {
  if (count >= kLanes) return store_floats(to, dtype, value);
  char buffer[sizeof(Floats)];
  store_floats(buffer, dtype, value);
  std::memcpy(to, buffer, count * size_of(dtype));
}

}  // namespace qsubclass
