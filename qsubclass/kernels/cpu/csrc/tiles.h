// The register tiles. Each lane is one output, so nothing is summed across lanes.
// `sums` is [Rows, 64] floats, a panel wide; a tile adds its products to it.
#pragma once

#include "dot.h"
#include "inputs.h"

namespace qsubclass {

constexpr int kTileColumns = kTileVectors * kLanes;

template <class C>
constexpr int kIntegerStepBytes = Dot<C::kWidth>::kSplit ? 2 * kStep : kStep;

// dots[m, n] += sum of q[n, k] * xq[m, k] over quads [First, End) of the step at `lines`.
// Each block of a tile's columns has its own lines.
template <class C, int First, int End, int Rows, int Vectors, int Blocks>
QS_INLINE void add_quads(const uint32_t* const (&lines)[Blocks], const ByteTable& table,
                         const char* x, Prefetcher& ahead, Words (&dots)[Rows][Vectors]) {
  using D = Dot<C::kWidth>;
  constexpr int kBits = C::kBits, kAdds = std::min(D::kAdds, End - First);
  const auto read = [&](int v, int q) __attribute__((always_inline)) {
    if (q * kBits % kQuads < kBits && v * kLanes % kBlock == 0) ahead.advance();  // once a line
    return D::codes(quad_bytes<C>(table, lines[v * kLanes / kBlock] + v * kLanes % kBlock, q));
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

// What a panel's groups have beside their codes. `any` is scales of any dtype, and perhaps zeros.
enum class Grids { bfloat16_scales, floats_with_offsets, any };

// sums[m, n] += sum over groups of sx[m] * sum over k of weight[n, k] * xq[m, k]
template <class C, int Rows, int Vectors, Grids Form>
QS_INLINE void add_groups(const Panel panel, const Geometry shape, int first_column, const char* x,
                          const GroupSummary* summaries, Prefetcher& shared_ahead, float* sums) {
  constexpr int kBlocks = ceil_div(Vectors * kLanes, kBlock);
  constexpr bool kSmall = Rows * Vectors <= 4;  // so that its sums can stay in registers
  const Dtype dtype = Form == Grids::any               ? panel.scale_dtype
                      : Form == Grids::bfloat16_scales ? Dtype::bfloat16
                                                       : Dtype::float32;
  constexpr bool kOffsets = Form == Grids::floats_with_offsets;
  // Several blocks at a time look a whole panel ahead, a single one just down its stream.
  const int64_t scales_ahead = kBlocks > 1 ? 2 * kPanel * shape.groups : 1024;
  const int64_t steps_per_group = shape.stride / kStep;
  Prefetcher ahead = shared_ahead;
  const uint32_t* lines[kBlocks];
  int64_t grids[kBlocks];
  QS_UNROLLED (int b = 0; b < kBlocks; ++b) {
    const Columns columns(panel, shape, C::kBits, first_column + b * kBlock);
    lines[b] = columns.codes, grids[b] = columns.grid;
  }
  const auto grid = [&](int v) { return grids[v * kLanes / kBlock] + v * kLanes % kBlock; };
  const auto next_step = [&]() __attribute__((always_inline)) {
    x += Rows * kIntegerStepBytes<C>;
    QS_UNROLLED (int b = 0; b < kBlocks; ++b) lines[b] += C::kBits * kBlock;
  };
  Floats totals[Rows][Vectors];
  const auto sum_at = [sums](int m, int v) { return sums + m * kPanel + v * kLanes; };
  if constexpr (kSmall)
    QS_UNROLLED (int m = 0; m < Rows; ++m)
      QS_UNROLLED (int v = 0; v < Vectors; ++v) totals[m][v] = load<Floats>(sum_at(m, v));

  for (int64_t group = 0, left = shape.steps; group < shape.groups; ++group, summaries += Rows) {
    Words dots[Rows][Vectors];
    QS_UNROLLED (int m = 0; m < Rows; ++m)
      QS_UNROLLED (int v = 0; v < Vectors; ++v) dots[m][v] = splat(summaries[m].start);
    if constexpr (C::kHalves) {
      if (group % 2 == 0) {
        add_quads<C, 0, kQuads / 2>(lines, panel.table, x, ahead, dots);
      } else {
        add_quads<C, kQuads / 2, kQuads>(lines, panel.table, x, ahead, dots);
        next_step();
      }
    } else {
      const int64_t end = std::max<int64_t>(0, left - steps_per_group);
      do {
        add_quads<C, 0, kQuads>(lines, panel.table, x, ahead, dots);
        next_step();
      } while (--left > end);
    }

    Floats scales[Vectors], others[Vectors];
    QS_UNROLLED (int v = 0; v < Vectors; ++v) {
      const char* from = panel.scales + grid(v) * size_of(dtype);
      if (!kOffsets && v * kLanes % kBlock == 0) prefetch(from, scales_ahead);
      scales[v] = load_floats(from, dtype);
    }
    const auto add = [&](auto term) __attribute__((always_inline)) {
      QS_UNROLLED (int m = 0; m < Rows; ++m) {
        const float scale = summaries[m].scale, sum = summaries[m].sum;
        QS_UNROLLED (int v = 0; v < Vectors; ++v) {
          const Floats value = term(v, to_floats(dots[m][v]), sum);
          if constexpr (kSmall) totals[m][v] += value * scale;
          else store(sum_at(m, v), load<Floats>(sum_at(m, v)) + value * scale);
        }
      }
    };
    if constexpr (kOffsets) {
      QS_UNROLLED (int v = 0; v < Vectors; ++v) others[v] = load<Floats>(panel.offsets + grid(v));
      add([&](int v, Floats dot, float sum) { return dot * scales[v] - others[v] * sum; });
    } else if (Form == Grids::any && !C::kTable && !C::kHalves && panel.zeros) {
      QS_UNROLLED (int v = 0; v < Vectors; ++v)
        others[v] = to_floats(load_uint8(panel.zeros + grid(v)) - panel.center);
      add([&](int v, Floats dot, float sum) { return (dot - others[v] * sum) * scales[v]; });
    } else {
      add([&](int v, Floats dot, float) { return dot * scales[v]; });
    }
    QS_UNROLLED (int b = 0; b < kBlocks; ++b) grids[b] += kBlock;
  }
  if constexpr (kSmall)
    QS_UNROLLED (int m = 0; m < Rows; ++m)
      QS_UNROLLED (int v = 0; v < Vectors; ++v) store(sum_at(m, v), totals[m][v]);
  shared_ahead = ahead;
}

template <class C, int Rows, int Vectors>
void integer_tile(const Panel& panel, const Geometry& shape, int first_column, const char* x,
                  const GroupSummary* summaries, Prefetcher& ahead, float* sums) {
  const auto run = [&](auto form) __attribute__((always_inline)) {
    add_groups<C, Rows, Vectors, form()>(panel, shape, first_column, x, summaries, ahead, sums);
  };
  constexpr bool kPlain = !C::kTable && !C::kHalves && C::kWidth == C::kBits;
  if (panel.offsets) return run(std::integral_constant<Grids, Grids::floats_with_offsets>{});
  if constexpr (kPlain && Rows * Vectors <= 4)
    if (!panel.zeros && panel.scale_dtype == Dtype::bfloat16)
      return run(std::integral_constant<Grids, Grids::bfloat16_scales>{});
  run(std::integral_constant<Grids, Grids::any>{});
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
