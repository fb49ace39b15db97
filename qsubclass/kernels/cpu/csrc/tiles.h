// The register tiles. Each lane is one output, so nothing is summed across lanes.
// `sums` is [Rows, 64] floats, a panel wide; a tile adds its products to it.
#pragma once

#include "dot.h"
#include "inputs.h"

namespace qsubclass {

constexpr int kTileColumns = kTileVectors * kLanes;

template <class C>
constexpr int kIntegerStepBytes = Dot<C::kWidth>::kSplit ? 2 * kStep : kStep;

// dots[m, n] += sum of q[n, k] * xq[m, k] over quads [First, End) of a step, which is `offset`
// words into the columns.
template <class C, int First, int End, int Rows, int Vectors>
QS_INLINE void add_quads(const Columns (&columns)[Vectors], const ByteTable& table, int64_t offset,
                         const char* x, Prefetcher& ahead, Words (&dots)[Rows][Vectors]) {
  using D = Dot<C::kWidth>;
  constexpr int kBits = C::kBits, kAdds = std::min(D::kAdds, End - First);
  const auto read = [&](int v, int q) __attribute__((always_inline)) {
    if (q * kBits % kQuads < kBits && v * kLanes % kBlock == 0) ahead.advance();  // once a line
    return D::codes(quad_bytes<C>(table, columns[v].codes + offset, q));
  };
  const auto input = [&](int m, int q) __attribute__((always_inline)) {
    return D::template broadcast<Vectors>(x + m * kIntegerStepBytes<C> + 4 * q);
  };
  // Reloading a line for its next quad is cheaper than a register to keep it in.
  const auto forget_loads = [] {
    if (Rows * Vectors > 4) asm volatile("" ::: "memory");
  };

  if constexpr (D::kNarrow && kAdds <= 2) {
    // So short a run of 16-bit sums keeps its codes in registers, and needs none for those sums.
    QS_UNROLLED (int q = First; q < End; q += kAdds) {
      Words codes[kAdds][Vectors];
      QS_UNROLLED (int i = 0; i < kAdds; ++i)
        QS_UNROLLED (int v = 0; v < Vectors; ++v) codes[i][v] = read(v, q + i);
      QS_UNROLLED (int m = 0; m < Rows; ++m) {
        Words part[Vectors] = {};
        QS_UNROLLED (int i = 0; i < kAdds; ++i) {
          const auto inputs = input(m, q + i);
          QS_UNROLLED (int v = 0; v < Vectors; ++v) part[v] = D::add(part[v], codes[i][v], inputs);
        }
        QS_UNROLLED (int v = 0; v < Vectors; ++v)
          dots[m][v] = D::settled(dots[m][v] + D::widen(part[v]));
      }
      forget_loads();
    }
  } else {
    // A small tile has too few sums to hide an instruction's latency, so it deals the quads to two.
    constexpr bool kSmall = Rows * Vectors < 4 && !D::kNarrow;
    Words part[Rows][Vectors] = {};
    QS_UNROLLED (int q = First; q < End; ++q) {
      auto& target = D::kNarrow || (kSmall && q % 2) ? part : dots;
      decltype(D::codes(Words{})) codes[Vectors];
      QS_UNROLLED (int v = 0; v < Vectors; ++v) codes[v] = read(v, q);
      QS_UNROLLED (int m = 0; m < Rows; ++m) {
        const auto inputs = input(m, q);
        QS_UNROLLED (int v = 0; v < Vectors; ++v)
          target[m][v] = D::add(target[m][v], codes[v], inputs);
        if (kAdds < End - First && (q + 1) % kAdds == 0)
          QS_UNROLLED (int v = 0; v < Vectors; ++v) {
            dots[m][v] = D::settled(dots[m][v] + D::widen(part[m][v]));
            part[m][v] = Words{};
          }
      }
      forget_loads();
    }
    if ((D::kNarrow && kAdds == End - First) || kSmall)
      QS_UNROLLED (int m = 0; m < Rows; ++m)
        QS_UNROLLED (int v = 0; v < Vectors; ++v) dots[m][v] += D::widen(part[m][v]);
  }
}

// sums[m, n] += sum over groups of sx[m] * sum over k of weight[n, k] * xq[m, k]
template <class C, int Rows, int Vectors>
void integer_tile(const Panel& shared_panel, const Geometry& shared_shape, int first_column,
                  const char* x, const GroupSummary* summaries, Prefetcher& shared_ahead,
                  float* sums) {
  Prefetcher ahead = shared_ahead;
  const Panel panel = shared_panel;  // copies, which the stores to `sums` cannot alias
  const Geometry shape = shared_shape;
  // Several blocks at a time look a whole panel ahead, a single one just down its stream.
  const int64_t scales_ahead = Vectors * kLanes > kBlock ? 2 * kPanel * shape.groups : 1024;
  Columns columns[Vectors];
  QS_UNROLLED (int v = 0; v < Vectors; ++v)
    columns[v] = Columns(panel, shape, C::kBits, first_column + v * kLanes);

  for (int64_t group = 0, step = 0; group < shape.groups; ++group, summaries += Rows) {
    Words dots[Rows][Vectors];
    QS_UNROLLED (int m = 0; m < Rows; ++m)
      QS_UNROLLED (int v = 0; v < Vectors; ++v) dots[m][v] = splat(summaries[m].start);
    if constexpr (C::kHalves) {
      const int64_t offset = group / 2 * C::kBits * kBlock;
      if (group % 2 == 0) {
        add_quads<C, 0, kQuads / 2>(columns, panel.table, offset, x, ahead, dots);
      } else {
        add_quads<C, kQuads / 2, kQuads>(columns, panel.table, offset, x, ahead, dots);
        x += Rows * kIntegerStepBytes<C>;
      }
    } else {
      const int64_t end = uint64_t(shape.end(group)) / kStep;
      do {
        add_quads<C, 0, kQuads>(columns, panel.table, step * C::kBits * kBlock, x, ahead, dots);
        x += Rows * kIntegerStepBytes<C>;
      } while (++step < end);
    }

    Floats products[Rows][Vectors], scales[Vectors];
    QS_UNROLLED (int m = 0; m < Rows; ++m)
      QS_UNROLLED (int v = 0; v < Vectors; ++v) products[m][v] = to_floats(dots[m][v]);
    const auto finish = [&](auto term) __attribute__((always_inline)) {
      QS_UNROLLED (int m = 0; m < Rows; ++m) {
        const float scale = summaries[m].scale;
        QS_UNROLLED (int v = 0; v < Vectors; ++v) {
          float* sum = sums + m * kPanel + v * kLanes;
          store(sum, load<Floats>(sum) + term(m, v) * scale);
        }
      }
    };
    if (panel.offsets) {
      Floats offsets[Vectors];
      QS_UNROLLED (int v = 0; v < Vectors; ++v) {
        scales[v] = load<Floats>(panel.scales + (columns[v].grid + group * kBlock) * 4);
        offsets[v] = columns[v].offsets(panel, group);
      }
      finish([&](int m, int v) { return products[m][v] * scales[v] - offsets[v] * summaries[m].sum; });
      continue;
    }
    if (!C::kTable && !C::kHalves && panel.zeros)
      QS_UNROLLED (int v = 0; v < Vectors; ++v) {
        const Floats shifts = to_floats(columns[v].zeros(panel, group) - panel.center);
        QS_UNROLLED (int m = 0; m < Rows; ++m) products[m][v] -= shifts * summaries[m].sum;
      }
    QS_UNROLLED (int v = 0; v < Vectors; ++v) {
      prefetch(columns[v].scale_address(panel, group), scales_ahead);
      scales[v] = columns[v].scales(panel, group);
    }
    finish([&](int m, int v) { return products[m][v] * scales[v]; });
  }
  shared_ahead = ahead;
}

// weights[k, n] for steps [begin, end) of one tile's columns.
template <class C>
void dequantize(const Panel& shared_panel, const Geometry& shape, int first_column, int64_t begin,
                int64_t end, float* weights) {
  const Panel panel = shared_panel;
  for (int v = 0; v < kTileVectors; ++v) {
    const Columns columns(panel, shape, C::kBits, first_column + v * kLanes);
    float* to = weights + v * kLanes;
    int64_t next = begin * kStep / shape.stride, until = 0;
    Floats scales = {}, offsets = {};
    Words zeros = splat(uint32_t(panel.center));
    for (int64_t step = begin; step < end; ++step) {
      const uint32_t* lines = columns.codes + step * C::kBits * kBlock;
      QS_UNROLLED (int q = 0; q < kQuads; ++q) {
        // Half a step past the last group repeats its scale, and meets inputs of zero.
        if (q % (C::kHalves ? 4 : 8) == 0 && step * kStep + 4 * q >= until && next < shape.groups) {
          scales = columns.scales(panel, next);
          if (panel.zeros) zeros = columns.zeros(panel, next);
          if (panel.offsets) offsets = columns.offsets(panel, next);
          until = shape.end(next++);
        }
        const Words bytes = quad_bytes<C>(panel.table, lines, q);
        QS_UNROLLED (int i = 0; i < 4; ++i, to += kTileColumns) {
          const Words byte = bytes >> 8 * i;
          if constexpr (C::kWidth) store(to, to_floats((byte & 0xff) - zeros) * scales - offsets);
          else if constexpr (C::kBits == 8) store(to, from_e4m3(byte) * scales);
          else store(to, gather_of_16(panel.type->levels, byte) * scales);
        }
      }
    }
  }
}

template <class... Arguments>
void dequantize_any(Kind kind, Arguments&&... arguments) {
  if (kind.width)
    with_codes(kind, [&](auto codes) {
      using C = decltype(codes);
      if constexpr (C::kWidth >= C::kBits) dequantize<C>(arguments...);  // none is spelt out
    });
  else if (kind.bits == 8) dequantize<Codes<8, 0>>(arguments...);
  else dequantize<Codes<4, 0>>(arguments...);
}

struct IntegerTile {
  decltype(&integer_tile<Codes<4>, 1, kTileVectors>) run;
  int columns;
};

// Up to this many rows wait on memory, which is read fastest as one stream: a block at a time.
constexpr int kStreamingRows = std::min(3, kIntegerRows - 1);

template <class C>
IntegerTile integer_tile_of(int height) {
  IntegerTile tile;
  if (height <= kStreamingRows)
    with_constant<1, kStreamingRows>(height, [&](auto rows) {
      tile = {integer_tile<C, rows(), kBlock / kLanes>, kBlock};
    });
  else
    with_constant<kStreamingRows + 1, kIntegerRows>(height, [&](auto rows) {
      tile = {integer_tile<C, rows(), kTileVectors>, kTileColumns};
    });
  return tile;
}

// Each is in a file of its own, so that they compile side by side.
IntegerTile even_tile(Kind kind, int height);
IntegerTile table_tile(Kind kind, int height);

// sums[m, n] += sum over k of weights[k, n] * x[m, k]. The next tile's x is `x_stride` bytes on.
template <int Rows>
void float_tile(const float* weights, const float* x, int64_t x_stride, int64_t steps,
                Prefetcher& shared_ahead, float* sums) {
  Prefetcher ahead = shared_ahead;
  Floats dots[Rows][kTileVectors] = {};
  do {
#pragma GCC unroll 1
    for (int q = 0; q < kQuads; ++q) {
      ahead.advance();
      prefetch(x, x_stride + 16 * q * Rows);
      prefetch(x, x_stride + 16 * q * Rows + 8 * Rows);
      QS_UNROLLED (int i = 0; i < 4; ++i, weights += kTileColumns) {
        Floats row[kTileVectors];
        QS_UNROLLED (int v = 0; v < kTileVectors; ++v) row[v] = load<Floats>(weights + v * kLanes);
        QS_UNROLLED (int m = 0; m < Rows; ++m)
          QS_UNROLLED (int v = 0; v < kTileVectors; ++v)
            dots[m][v] += row[v] * x[m * kStep + 4 * q + i];
      }
    }
    x += Rows * kStep;
  } while (--steps);
  shared_ahead = ahead;
  QS_UNROLLED (int m = 0; m < Rows; ++m)
    QS_UNROLLED (int v = 0; v < kTileVectors; ++v) {
      float* sum = sums + m * kPanel + v * kLanes;
      store(sum, load<Floats>(sum) + dots[m][v]);
    }
}

}  // namespace qsubclass
