// A few float rows against FP8 codes, which are widened as they are read. An E4M3 byte becomes the
// float16 of 1/256 of its value by a shift and a mask, subnormals included.
#pragma once

#include "inputs.h"

namespace qsubclass {

constexpr int kMostFp8Rows = 3;  // more repay dequantizing the panel

template <int First, int... Lane>
QS_INLINE Floats every_other(Floats a, Floats b, std::integer_sequence<int, Lane...>) {
  return (Floats)QS_SHUFFLE((Ints)a, (Ints)b, (2 * Lane + First)...);
}

template <int... Lane>
QS_INLINE Floats in_turns(float a, float b, std::integer_sequence<int, Lane...>) {
  return (Floats)QS_SHUFFLE((Ints)splat(a), (Ints)splat(b), (Lane % 2 * kLanes + Lane)...);
}

// sums[m, n] += sum over k of weight[n, k] * x[m, k], for the block of outputs from `first` on.
template <int Rows>
void fp8_rows(const Panel& panel, const Geometry& shape, int first, const float* x, float* sums) {
  constexpr int kVectors = kBlock / kLanes;
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
  const uint32_t* line = Columns(panel, shape, 8, first).codes;
  Prefetcher ahead(line, 4096, kLineBytes);
  for (int64_t group = 0, step = 0; group < shape.groups; ++group) {
    // Two neighbouring lanes are one output, and the halves of a vector of outputs lie apart.
    Floats dots[Rows][2 * kVectors] = {};
    for (const int64_t end = shape.end(group) / kStep; step < end; ++step, x += Rows * kStep)
      QS_UNROLLED (int q = 0; q < kQuads; ++q, line += kBlock) {
        ahead.advance();
        QS_UNROLLED (int odd = 0; odd < 2; ++odd) {
          Shorts halves[kVectors];
          QS_UNROLLED (int v = 0; v < kVectors; ++v) {
            const auto pairs = load<UnsignedShorts>(line + v * kLanes);
            halves[v] = (Shorts)(odd ? pairs : pairs << 8) >> 1 & int16_t(0xbf80);
          }
          QS_UNROLLED (int h = 0; h < 2 * kVectors; ++h) {
            const Floats weights = load_float16(reinterpret_cast<char*>(halves) + h * 2 * kLanes);
            QS_UNROLLED (int m = 0; m < Rows; ++m) {
              const float* quad = x + m * kStep + 4 * q + odd;
              dots[m][h] += weights * in_turns(quad[0], quad[2], lanes);
            }
          }
        }
      }
    QS_UNROLLED (int v = 0; v < kVectors; ++v) {
      const Floats scales = Columns(panel, shape, 8, first + v * kLanes).scales(panel, group);
      QS_UNROLLED (int m = 0; m < Rows; ++m) {
        const Floats low = dots[m][2 * v], high = dots[m][2 * v + 1];
        const Floats dot = every_other<0>(low, high, lanes) + every_other<1>(low, high, lanes);
        float* sum = sums + m * kPanel + v * kLanes;
        store(sum, load<Floats>(sum) + dot * 256.f * scales);
      }
    }
  }
}

}  // namespace qsubclass
