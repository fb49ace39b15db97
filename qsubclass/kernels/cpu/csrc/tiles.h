// The register tiles. Each lane is one output, so nothing is summed across lanes.
// `sums` is [Rows, 64] floats, a panel wide; a tile adds its products to it.
#pragma once

#include "dot.h"
#include "inputs.h"

namespace qsubclass {

constexpr int kTileColumns = kTileVectors * kLanes;
#ifndef QS_PF
#define QS_PF 2048
#endif
constexpr int kPrefetchBytes = QS_PF;

// sums[m, n] += sum over groups of s[n] * sx[m] * sum over k of (q[n, k] - z[n]) * xq[m, k]
template <int Bits, int Rows, int Vectors>
void integer_tile(const Panel& shared_panel, const Geometry& shared_shape, int first_column,
                  const int8_t* x, const GroupSummary* summaries, float* sums) {
  using D = Dot<Bits>;
  const Panel panel = shared_panel;  // copies, which the stores to `sums` cannot alias
  const Geometry shape = shared_shape;
  Columns columns[Vectors];
  QS_UNROLL for (int v = 0; v < Vectors; ++v)
    columns[v] = Columns(panel, shape, Bits, first_column + v * kLanes);

  for (int64_t group = 0, step = 0; group < shape.groups; ++group, summaries += Rows) {
    Words dots[Rows][Vectors];
    QS_UNROLL for (int m = 0; m < Rows; ++m)
      QS_UNROLL for (int v = 0; v < Vectors; ++v) dots[m][v] = splat(summaries[m].start);

    const int64_t end = shape.end_step(group);
    do {
      Words part[Rows][Vectors];
      QS_UNROLL for (int m = 0; m < Rows; ++m)
        QS_UNROLL for (int v = 0; v < Vectors; ++v) part[m][v] = D::kNarrow ? Words{} : dots[m][v];
      QS_UNROLL for (int q = 0; q < kQuads; ++q) {
        decltype(D::codes(Words{})) codes[Vectors];
        QS_UNROLL for (int v = 0; v < Vectors; ++v) {
          const uint32_t* lines = columns[v].codes + step * Bits * kBlock;
          if (q < Bits && v * kLanes % kBlock == 0) prefetch(lines, kPrefetchBytes + q * kLineBytes);
          codes[v] = D::codes(quad<Bits>(lines, q));
        }
        QS_UNROLL for (int m = 0; m < Rows; ++m) {
          const auto inputs = D::inputs(splat(load<uint32_t>(x + m * kStep + 4 * q)));
          QS_UNROLL for (int v = 0; v < Vectors; ++v) part[m][v] = D::add(part[m][v], codes[v], inputs);
        }
        // Reloading a line for its next quad is cheaper than a register to keep it in.
        if (Rows * Vectors > 4) asm volatile("" ::: "memory");
      }
      QS_UNROLL for (int m = 0; m < Rows; ++m)
        QS_UNROLL for (int v = 0; v < Vectors; ++v)
          dots[m][v] = D::kNarrow ? dots[m][v] + D::widen(part[m][v]) : part[m][v];
      x += Rows * kStep;
    } while (++step < end);

    QS_UNROLL for (int v = 0; v < Vectors; ++v) {
      prefetch(columns[v].scale_address(panel, group), kPrefetchBytes / 4);
      const Floats scales = columns[v].scales(panel, group);
      Floats products[Rows];
      QS_UNROLL for (int m = 0; m < Rows; ++m) products[m] = to_floats(dots[m][v]);
      if (panel.zeros) {
        const Floats shifts = to_floats(columns[v].zeros(panel, group) - panel.center);
        QS_UNROLL for (int m = 0; m < Rows; ++m) products[m] -= shifts * summaries[m].sum;
      }
      QS_UNROLL for (int m = 0; m < Rows; ++m) {
        float* sum = sums + m * kPanel + v * kLanes;
        store(sum, load<Floats>(sum) + products[m] * (scales * summaries[m].scale));
      }
    }
  }
}

// weights[k, n] = (q - z) * s for steps [begin, end) of one tile's columns.
template <int Bits>
void dequantize(const Panel& shared_panel, const Geometry& shape, int first_column, int64_t begin,
                int64_t end, float* weights) {
  const Panel panel = shared_panel;
  for (int v = 0; v < kTileVectors; ++v) {
    const Columns columns(panel, shape, Bits, first_column + v * kLanes);
    float* to = weights + v * kLanes;
    for (int64_t step = begin, group = begin / shape.group_steps; step < end; ++group) {
      const Floats scales = columns.scales(panel, group);
      const Words zeros = panel.zeros ? columns.zeros(panel, group) : splat(uint32_t(panel.center));
      for (const int64_t last = std::min(end, shape.end_step(group)); step < last; ++step) {
        const uint32_t* lines = columns.codes + step * Bits * kBlock;
        QS_UNROLL for (int q = 0; q < kQuads; ++q) {
          if (q < Bits) prefetch(lines, kPrefetchBytes + q * kLineBytes);
          const Words codes = quad<Bits>(lines, q);
          QS_UNROLL for (int i = 0; i < 4; ++i, to += kTileColumns)
            store(to, to_floats((codes >> 8 * i & 0xff) - zeros) * scales);
        }
      }
    }
  }
}

// sums[m, n] += sum over k of weights[k, n] * x[m, k]
template <int Rows>
void float_tile(const float* weights, const float* x, int64_t steps, float* sums) {
  Floats dots[Rows][kTileVectors];
  QS_UNROLL for (int m = 0; m < Rows; ++m)
    QS_UNROLL for (int v = 0; v < kTileVectors; ++v) dots[m][v] = Floats{};
  do {
    _Pragma("GCC unroll 4") for (int k = 0; k < kStep; ++k, weights += kTileColumns) {
      Floats row[kTileVectors];
      QS_UNROLL for (int v = 0; v < kTileVectors; ++v) row[v] = load<Floats>(weights + v * kLanes);
      QS_UNROLL for (int m = 0; m < Rows; ++m)
        QS_UNROLL for (int v = 0; v < kTileVectors; ++v) dots[m][v] += row[v] * x[m * kStep + k];
    }
    x += Rows * kStep;
  } while (--steps);
  QS_UNROLL for (int m = 0; m < Rows; ++m)
    QS_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      float* sum = sums + m * kPanel + v * kLanes;
      store(sum, load<Floats>(sum) + dots[m][v]);
    }
}

}  // namespace qsubclass
