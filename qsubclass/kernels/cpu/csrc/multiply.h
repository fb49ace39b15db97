// One panel times a band of rows: the loops around the register tiles, and what they prefetch.
#pragma once

#include "fp8_rows.h"
#include "tiles.h"

namespace qsubclass {

constexpr int kFloatSteps = 8;  // of weights dequantized at a time, to stay near L1

// Memory to fetch while a panel is multiplied: `bytes` of it, from `offset` bytes past `base`.
struct Upcoming {
  const void* base;
  int64_t offset, bytes;

  Prefetcher over(int64_t calls) const {
    return {base, offset, std::min<int64_t>(kLineBytes, ceil_div(bytes, calls))};
  }
};

// The part of y that a band writes. Its rows lie far apart, and would each miss the cache if the
// stores were the first to touch them.
struct Outputs {
  char* y;
  int64_t stride, row_bytes;
  int digits;

  void prefetch_rows(int first, int count) const {
    for (int m = first / digits; m < (first + count) / digits; ++m)
      prefetch_range(y + m * stride, row_bytes);
  }
};

struct Multiplication {
  const Geometry& shape;
  const Panel& panel;
  Kind kind;
  Upcoming upcoming;
  Outputs outputs;

  // sums[row - begin] += inputs[row] @ panel.T, for int8 rows [begin, end).
  void add_integers(const Inputs& inputs, int64_t begin, int64_t end, float* sums) const {
    const int64_t lines = panel.blocks * shape.steps * kind.bits;
    Prefetcher ahead = upcoming.over(lines * ceil_div(end - begin, inputs.height));
    for (int64_t row = begin; row < end; row += inputs.height, sums += inputs.height * kPanel) {
      const int height = inputs.height_from(row);
      outputs.prefetch_rows(row - begin, height);
      const IntegerTile tile =
          (kind.table || kind.width < kind.bits ? table_tile : even_tile)(kind, height);
      for (int column = 0; column < panel.blocks * kBlock; column += tile.columns)
        tile.run(panel, shape, column, inputs.tile(shape, row),
                 inputs.summaries + row * shape.groups, ahead, sums + column);
    }
  }

  // The same for float rows. `weights` has room for kFloatSteps steps of one tile's columns.
  void add_floats(const Inputs& inputs, int64_t begin, int64_t end, float* weights,
                  float* sums) const {
    if (!kind.width && kind.bits == 8 && inputs.rows <= std::min(kMostFp8Rows, kFloatRows))
      return with_constant<1, kMostFp8Rows>(inputs.rows, [&](auto rows) {
        const auto* x = reinterpret_cast<const float*>(inputs.values);
        for (int column = 0; column < panel.blocks * kBlock; column += kBlock)
          fp8_rows<rows()>(panel, shape, column, x, sums + column);
      });
    const int64_t tiles = ceil_div(end - begin, kFloatRows) * (kPanel / kTileColumns);
    Prefetcher ahead = upcoming.over(tiles * shape.steps * kQuads);
    for (int64_t step = 0; step < shape.steps; step += kFloatSteps) {
      const int64_t steps = std::min<int64_t>(kFloatSteps, shape.steps - step);
      for (int column = 0; column < panel.blocks * kBlock; column += kTileColumns) {
        dequantize_any(kind, panel, shape, column, step, step + steps, weights);
        for (int64_t row = begin; row < end; row += kFloatRows) {
          const int height = inputs.height_from(row);
          if (step + steps == shape.steps && column == 0)
            outputs.prefetch_rows(row - begin, height);
          const float* x =
              reinterpret_cast<const float*>(inputs.tile(shape, row)) + step * height * kStep;
          with_constant<1, kFloatRows>(height, [&](auto rows) {
            float_tile<rows()>(weights, x, height * shape.steps * inputs.step_bytes, steps, ahead,
                               sums + (row - begin) * kPanel + column);
          });
        }
      }
    }
  }
};

}  // namespace qsubclass
