// Reads the rows of a key/value cache, as floats or as int8 with a scale each.
#pragma once

#include <algorithm>

#include "kernels.h"
#include "simd.h"

namespace qsubclass {
namespace {

constexpr int kColumns = kTileVectors * kLanes;

// The keys or values of one span.
struct Rows {
  const char* base;
  int64_t stride, size;  // bytes from one to the next, and elements in each
  Dtype dtype;
  bool scaled = false;

  int64_t bytes() const { return scaled ? size + kScaleBytes : size * size_of(dtype); }

  QS_INLINE float scale(int row) const {
    const auto* pair = reinterpret_cast<const int8_t*>(base + row * stride + size);
    const uint32_t power = uint32_t(pair[1] + 127) << 23;
    return (64 + pair[0]) * load<float>(&power);
  }

  // scores[i] = query . row i, for int8 rows before `end`.
  void dots(const float* query, int end, float* scores, Prefetcher ahead) const {
    for (int first = 0; first < end; first += kLanes) {
      Floats sums[kLanes] = {}, scales;
      const char* rows[kLanes];
      QS_UNROLLED (int j = 0; j < kLanes; ++j) {
        const int row = std::min(first + j, end - 1);
        rows[j] = base + row * stride, scales[j] = scale(row);
        ahead.advance(), ahead.advance();
      }
      for (int64_t d = 0; d < size; d += kLanes) {
        const Floats q = load<Floats>(query + d);
        QS_UNROLLED (int j = 0; j < kLanes; ++j) sums[j] += q * to_floats(load_int8(rows[j] + d));
      }
      transpose(sums);
      QS_UNROLLED (int j = 1; j < kLanes; ++j) sums[0] += sums[j];
      store(scores + first, sums[0] * scales);
    }
  }

  // to[d : d + Vectors * kLanes] = the sum of weights[i] * int8 row i. A weight of 0 skips its row.
  template <int Vectors>
  void mix(const float* weights, int end, int64_t d, float* to, Prefetcher& ahead) const {
    Floats sums[Vectors] = {};
    for (int i = 0; i < end; ++i) {
      ahead.advance(), ahead.advance();
      if (weights[i] == 0) continue;
      const float weight = weights[i] * scale(i);
      QS_UNROLLED (int v = 0; v < Vectors; ++v)
        sums[v] += weight * to_floats(load_int8(base + i * stride + d + v * kLanes));
    }
    QS_UNROLLED (int v = 0; v < Vectors; ++v) store(to + d + v * kLanes, sums[v]);
  }

  // Walks `count` rows in `calls` calls. Rows with gaps are left to the hardware.
  Prefetcher prefetcher(int64_t count, int64_t calls) const {
    const int64_t total = stride == bytes() ? count * stride : 0;
    return {base, 0, ceil_div(total, std::max<int64_t>(calls, 1))};
  }

  // to[size, kColumns] = the rows from `first` on, transposed; those from `end` on are arbitrary.
  void transpose_to(float* to, int first, int end, Prefetcher& shared_ahead) const {
    Prefetcher ahead = shared_ahead;
    for (int column = 0; column < kColumns; column += kLanes) {
      int64_t d = 0;
      if (first + column + kLanes <= end && !scaled)
        with_dtype(dtype, [&](auto type) __attribute__((always_inline)) {
          const int64_t step = stride, whole = size / kLanes * kLanes;
          for (const char* from = base + (first + column) * step; d < whole; d += kLanes) {
            Floats square[kLanes];
            QS_UNROLLED (int j = 0; j < kLanes; ++j) {
              if (j % 4 == 0) ahead.advance();
              square[j] = load_floats(from + j * step + d * size_of(type()), type());
            }
            transpose(square);
            QS_UNROLLED (int j = 0; j < kLanes; ++j)
              store(to + (d + j) * kColumns + column, square[j]);
          }
        });
      for (; d < size; d += kLanes) {
        Floats square[kLanes] = {};
        for (int j = 0; j < kLanes && first + column + j < end; ++j)
          square[j] = read(first + column + j, d);
        transpose(square);
        for (int j = 0; j < kLanes; ++j) store(to + (d + j) * kColumns + column, square[j]);
      }
    }
    shared_ahead = ahead;
  }

  QS_INLINE Floats read(int row, int64_t d) const {
    if (scaled && d < size) {
      char codes[kLanes] = {};
      const char* from = base + row * stride + d;
      if (d + kLanes > size) from = static_cast<char*>(std::memcpy(codes, from, size - d));
      return to_floats(load_int8(from)) * scale(row);
    }
    return d < size ? load_some(base + row * stride + d * size_of(dtype), dtype, size - d)
                    : Floats{};
  }
};

}  // namespace
}  // namespace qsubclass
