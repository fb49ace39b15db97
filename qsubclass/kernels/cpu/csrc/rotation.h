// The rotation of one row, in place: see rotation.py.
#pragma once

#include <cmath>

#include "simd.h"

namespace qsubclass {

// The butterflies within one vector.
template <int Distance, int... Lane>
QS_INLINE Floats butterflies(Floats v, std::integer_sequence<int, Lane...> lanes) {
  const Floats other = (Floats)QS_SHUFFLE((Ints)v, (Ints)v, (Lane ^ Distance)...);
  v = v * Floats{(Lane & Distance ? -1.f : 1.f)...} + other;
  if constexpr (Distance == 1) return v;
  else return butterflies<Distance / 2>(v, lanes);
}

// The normalized transform of `size` values, a power of two.
inline void hadamard_block(float* x, int64_t size) {
  const float gain = 1 / std::sqrt(float(size));
  if (size < kLanes) {
    for (int64_t i = 0; i < size; ++i) x[i] *= gain;
    for (int64_t distance = 1; distance < size; distance *= 2)
      for (int64_t i = 0; i < size; ++i)
        if (!(i & distance)) {
          const float a = x[i], b = x[i + distance];
          x[i] = a + b, x[i + distance] = a - b;
        }
    return;
  }
  for (int64_t i = 0; i < size; i += kLanes)
    store(x + i, butterflies<kLanes / 2>(load<Floats>(x + i) * gain,
                                         std::make_integer_sequence<int, kLanes>{}));
  for (int64_t distance = kLanes; distance < size; distance *= 2)
    for (float* run = x; run < x + size; run += 2 * distance)
      for (int64_t i = 0; i < distance; i += kLanes) {
        const Floats a = load<Floats>(run + i), b = load<Floats>(run + distance + i);
        store(run + i, a + b), store(run + distance + i, a - b);
      }
}

inline void hadamard(const Rotation& rotation, int64_t k, float* row) {
  for (int64_t start = 0, size = rotation.block; start < k; size /= 2)
    for (; start + size <= k; start += size) hadamard_block(row + start, size);
}

inline void apply_signs(const Rotation& rotation, int64_t k, float* row) {
  int64_t i = 0;
  for (; i + kLanes <= k; i += kLanes)
    store(row + i, load<Floats>(row + i) * to_floats(load_int8(rotation.signs + i)));
  for (; i < k; ++i) row[i] *= rotation.signs[i];
}

// From an input to what the stored weight meets.
inline void rotate(const Rotation& rotation, int64_t k, float* row) {
  apply_signs(rotation, k, row);
  hadamard(rotation, k, row);
}

// From a stored row to the weight's own.
inline void restore(const Rotation& rotation, int64_t k, float* row) {
  hadamard(rotation, k, row);
  apply_signs(rotation, k, row);
}

}  // namespace qsubclass
