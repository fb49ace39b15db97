// The float32 product that calibration and the solver spend their time in. A task packs a block of
// A that stays in L2, and sweeps it with one narrow strip of B after another, each in L1.
#include "kernels.h"
#include "threads.h"

namespace qsubclass {
namespace {

constexpr int kRows = kFloatRows, kColumns = kTileVectors * kLanes;
constexpr int64_t kDepth = kColumns > 16 ? 128 : 256;
constexpr int64_t kBandRows = 44 * kRows, kTaskColumns = 1024, kProductsPerThread = 1 << 20;

thread_local Scratch pack_scratch;

// to[k, i] = from[i, k] for Width lines of `depth` values, with zeros for those from `lines` on.
template <int Width>
void pack(const float* from, int64_t line_stride, int64_t stride, int64_t lines, int64_t depth,
          float* to) {
  int64_t k = 0;
  if (lines == Width && line_stride == 1) {
    for (; k < depth; ++k) {
      prefetch(from + k * stride, Width * 4 + 60);  // for the lines that are packed next
      std::memcpy(to + k * Width, from + k * stride, Width * 4);
    }
  } else if (lines == Width && stride == 1 && (Width < kLanes || Width % kLanes == 0)) {
    // A store may run past its row, into one that is written later, or into room to spare.
    for (; k + kLanes <= depth; k += kLanes)
      for (int first = 0; first < Width; first += kLanes) {
        Floats v[kLanes] = {};
        QS_UNROLLED (int i = 0; i < kLanes; ++i)
          if (first + i < Width) v[i] = load<Floats>(from + (first + i) * line_stride + k);
        transpose(v);
        QS_UNROLLED (int i = 0; i < kLanes; ++i) store(to + (k + i) * Width + first, v[i]);
      }
  }
  for (; k < depth; ++k)
    for (int i = 0; i < Width; ++i) to[k * Width + i] = i < lines ? from[i * line_stride + k * stride] : 0;
}

// c[rows, columns] = or += alpha * a * b, from packed operands.
void tile(const float* a, const float* b, int64_t depth, float alpha, bool overwrite, float* c,
          int64_t stride, int64_t rows, int64_t columns) {
  QS_UNROLLED (int m = 0; m < kRows; ++m)
    prefetch(c, m * stride * 4), prefetch(c, (m * stride + kColumns) * 4 - 4);
  Floats sums[kRows][kTileVectors] = {};
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; ++k, a += kRows, b += kColumns) {
    Floats row[kTileVectors];
    QS_UNROLLED (int v = 0; v < kTileVectors; ++v) row[v] = load<Floats>(b + v * kLanes);
    QS_UNROLLED (int m = 0; m < kRows; ++m)
      QS_UNROLLED (int v = 0; v < kTileVectors; ++v) sums[m][v] += row[v] * a[m];
  }
  QS_UNROLLED (int m = 0; m < kRows; ++m)
    QS_UNROLLED (int v = 0; v < kTileVectors; ++v) {
      const int64_t left = columns - v * kLanes;
      if (m >= rows || left <= 0) continue;
      float* to = c + m * stride + v * kLanes;
      const Floats old = overwrite ? Floats{} : load_some(to, Dtype::float32, left);
      store_some(to, Dtype::float32, left, old + alpha * sums[m][v]);
    }
}

void multiply(const Gemm& p, int64_t row, int64_t rows, int64_t column, int64_t columns) {
  const auto room = pack_scratch.take({(round_up(rows, kRows) * kDepth + kLanes) * 4, (kDepth * kColumns + kLanes) * 4});
  float *a = reinterpret_cast<float*>(room[0]), *b = reinterpret_cast<float*>(room[1]);
  for (int64_t k = 0; k < p.k; k += kDepth) {
    const int64_t depth = std::min(kDepth, p.k - k);
    for (int64_t m = 0; m < rows; m += kRows)
      pack<kRows>(p.a + (row + m) * p.a_strides[0] + k * p.a_strides[1], p.a_strides[0],
                  p.a_strides[1], std::min<int64_t>(kRows, rows - m), depth, a + m * depth);
    for (int64_t n = column; n < column + columns; n += kColumns) {
      const int64_t width = std::min<int64_t>(kColumns, column + columns - n);
      const float* from = p.b + k * p.b_strides[0] + n * p.b_strides[1];
      pack<kColumns>(from, p.b_strides[1], p.b_strides[0], width, depth, b);
      for (int64_t m = 0, line = 0; m < rows; m += kRows, ++line) {
        if (p.b_strides[0] == 1 && line < kColumns)  // the next strip, a line for each tile
          for (int64_t i = 0; i < depth * 4; i += kLineBytes)
            prefetch(from, (kColumns + line) * p.b_strides[1] * 4 + i);
        tile(a + m * depth, b, depth, p.alpha, p.overwrite && k == 0,
             p.c + (row + m) * p.c_stride + n, p.c_stride, rows - m, width);
      }
    }
  }
}

}  // namespace

void gemm(const Gemm& p, const ThreadPool& pool) {
  const int64_t band = round_up(ceil_div(p.m, ceil_div(p.m, kBandRows)), kRows);
  const int64_t bands = ceil_div(p.m, band);
  int64_t strips = ceil_div(p.n, kTaskColumns);
  while (strips * bands % pool.threads && strips * bands < 4 * pool.threads) ++strips;
  const int64_t strip = round_up(ceil_div(p.n, strips), kColumns);
  share(pool, p.m * p.n * p.k / kProductsPerThread, ceil_div(p.n, strip) * bands, [&](auto next) {
    for (int64_t task; (task = next()) >= 0;) {
      const int64_t row = task % bands * band, column = task / bands * strip;
      multiply(p, row, std::min(band, p.m - row), column, std::min(strip, p.n - column));
    }
  });
}

}  // namespace qsubclass
