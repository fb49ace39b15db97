// The product that calibration and the solver spend their time in. A task packs a block of A, and
// sweeps it with one narrow strip of B after another, each in L1.
//
// A rough product rounds each packed line to 16-bit fixed point, where an instruction makes twice
// as many products. Strips that this would not serve stay floats.
#include <cmath>
#include <numeric>

#include "dot.h"
#include "kernels.h"
#include "threads.h"

namespace qsubclass {
namespace {

constexpr int kRows = kFloatRows, kColumns = kTileVectors * kLanes;
constexpr int64_t kDepth = kColumns > 16 ? 256 : 512, kBandStrips = 88;  // of pairs, for L1
constexpr int64_t kTaskColumns = 2048, kProductsPerThread = 1 << 20;

thread_local Scratch pack_scratch;

// to[k, i] = from[i, k] for Width lines of `depth` values, with zeros for those from `lines` on.
template <int Width, Dtype Type>
void pack(const char* from, int64_t line_stride, int64_t stride, int64_t lines, int64_t depth,
          float* to) {
  constexpr int64_t kSize = size_of(Type);
  int64_t k = 0;
  // A store may run past its row, into one that is written later, or into room to spare.
  if (lines == Width && line_stride == 1) {
    for (; k < depth; ++k) {
      const char* row = from + k * stride * kSize;
      prefetch(row, Width * kSize + 60);  // for the lines that are packed next
      if constexpr (Type == Dtype::float32) std::memcpy(to + k * Width, row, Width * 4);
      else
        QS_UNROLLED (int i = 0; i < Width; i += kLanes)
          store(to + k * Width + i, load_some(row + i * kSize, Type, Width - i));
    }
  } else if (lines == Width && stride == 1 && (Width < kLanes || Width % kLanes == 0)) {
    for (; k + kLanes <= depth; k += kLanes)
      for (int first = 0; first < Width; first += kLanes) {
        Floats v[kLanes] = {};
        QS_UNROLLED (int i = 0; i < kLanes; ++i)
          if (first + i < Width)
            v[i] = load_floats(from + ((first + i) * line_stride + k) * kSize, Type);
        transpose(v);
        QS_UNROLLED (int i = 0; i < kLanes; ++i) store(to + (k + i) * Width + first, v[i]);
      }
  }
  for (; k < depth; ++k)
    for (int i = 0; i < Width; ++i)
      to[k * Width + i] =
          i < lines ? load_some(from + (i * line_stride + k * stride) * kSize, Type, 1)[0] : 0;
}

// Width lines of one operand, over one block of k, in the forms that the tiles read.
template <int Width>
struct Strip {
  alignas(kLineBytes) uint32_t pairs[kDepth / 2 * Width];  // line i's k and k + half, as int16
  float units[Width];                                      // what 1 stands for in each line
  bool has_pairs, has_floats;
  alignas(kLineBytes) float floats[kDepth * Width + kLanes];

  // Fills `pairs` from `values` [2 * half, Width], unless that would lose too much of some line.
  // A line's norm becomes 2^15, so no value overflows 16 bits and no sum of products 32.
  bool narrow(const float* values, int64_t half) {
    constexpr int kPeriod = std::lcm(Width, kLanes), kVectors = kPeriod / kLanes;
    constexpr float kNorm = 32700, kCoarse = 32;  // a value of fewer units may be 1% off
    Floats squares[kVectors] = {}, gains[kVectors];
    for (int64_t at = 0; at < 2 * half * Width; at += kPeriod)
      QS_UNROLLED (int v = 0; v < kVectors; ++v) {
        const Floats x = load<Floats>(values + at + v * kLanes);
        squares[v] += x * x;
      }
    float lanes[kPeriod];
    std::memcpy(lanes, squares, sizeof lanes);
    for (int i = Width; i < kPeriod; ++i) lanes[i % Width] += lanes[i];
    for (int i = 0; i < Width; ++i) {
      if (!(lanes[i] < 1e30f)) return false;  // NaN too
      // A line that is too small to square is left to count as coarse.
      units[i] = lanes[i] > 1e-28f ? std::sqrt(lanes[i]) / kNorm : 1;
      lanes[i] = 1 / units[i];
    }
    for (int i = Width; i < kPeriod; ++i) lanes[i] = lanes[i - Width];
    std::memcpy(gains, lanes, sizeof lanes);

    Ints votes[kVectors] = {};  // +1 for a coarse value, -1 for a fine one, and 0 for a zero
    const auto rounded = [&](int64_t at, int v) __attribute__((always_inline)) {
      const Floats x = load<Floats>(values + at + v * kLanes) * gains[v];
      const Ints size = (Ints)x & 0x7fffffff, fine = (Floats)size >= kCoarse;
      votes[v] += fine + fine - (size > 0);
      return (Words)round_to_ints(x);
    };
    for (int64_t at = 0; at < half * Width; at += kPeriod)
      QS_UNROLLED (int v = 0; v < kVectors; ++v)
        store(pairs + at + v * kLanes,
              (rounded(at, v) & 0xffff) | rounded(at + half * Width, v) << 16);
    int32_t counts[kPeriod];
    std::memcpy(counts, votes, sizeof counts);
    for (int i = Width; i < kPeriod; ++i) counts[i % Width] += counts[i];
    return *std::max_element(counts, counts + Width) <= 0;
  }
};

// The part of c that a tile covers.
struct Target {
  float* c;
  int64_t stride, rows, columns;
  bool overwrite;

  QS_INLINE void fetch() const {
    QS_UNROLLED (int m = 0; m < kRows; ++m)
      prefetch(c, m * stride * 4), prefetch(c, (m * stride + kColumns) * 4 - 4);
  }

  template <class Term>
  QS_INLINE void add(const Term& term) const {
    const auto each = [&](auto body) __attribute__((always_inline)) {
      QS_UNROLLED (int m = 0; m < kRows; ++m)
        QS_UNROLLED (int v = 0; v < kTileVectors; ++v) body(m, v, term(m, v));
    };
    float* const to = c;  // copies, which the stores cannot alias
    const int64_t step = stride;
    if (rows < kRows || columns < kColumns) {
      float terms[kRows][kColumns];
      each([&](int m, int v, Floats x) { store(terms[m] + v * kLanes, x); });
      for (int64_t m = 0; m < std::min<int64_t>(rows, kRows); ++m)
        for (int64_t n = 0; n < std::min<int64_t>(columns, kColumns); ++n)
          to[m * step + n] = (overwrite ? 0 : to[m * step + n]) + terms[m][n];
    } else if (overwrite) {
      each([&](int m, int v, Floats x) { store(to + m * step + v * kLanes, x); });
    } else {
      each([&](int m, int v, Floats x) {
        store(to + m * step + v * kLanes, load<Floats>(to + m * step + v * kLanes) + x);
      });
    }
  }
};

__attribute__((noinline)) void float_tile(const float* a, const float* b, int64_t depth, float alpha, const Target& target) {
  target.fetch();
  Floats sums[kRows][kTileVectors] = {};
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; ++k, a += kRows, b += kColumns) {
    Floats row[kTileVectors];
    QS_UNROLLED (int v = 0; v < kTileVectors; ++v) row[v] = load<Floats>(b + v * kLanes);
    QS_UNROLLED (int m = 0; m < kRows; ++m)
      QS_UNROLLED (int v = 0; v < kTileVectors; ++v) sums[m][v] += row[v] * a[m];
  }
  target.add([&](int m, int v) { return alpha * sums[m][v]; });
}

__attribute__((noinline)) void pair_tile(const Strip<kRows>& left, const Strip<kColumns>& right,
                                         int64_t half, float alpha, const Target& target) {
  target.fetch();
  Words sums[kRows][kTileVectors] = {};
  const uint32_t *a = left.pairs, *b = right.pairs;
  do {
    prefetch(a, sizeof left), prefetch(a, sizeof left + kRows * 8);  // the band's next strip
    QS_UNROLLED (int k = 0; k < 4; ++k, a += kRows, b += kColumns) {
      Words row[kTileVectors];
      QS_UNROLLED (int v = 0; v < kTileVectors; ++v) row[v] = load<Words>(b + v * kLanes);
      QS_UNROLLED (int m = 0; m < kRows; ++m)
        QS_UNROLLED (int v = 0; v < kTileVectors; ++v)
          sums[m][v] = add_pairs(sums[m][v], row[v], splat(a[m]));
    }
  } while (half -= 4);
  target.add([&](int m, int v) {
    return to_floats(sums[m][v]) * load<Floats>(right.units + v * kLanes) * (alpha * left.units[m]);
  });
}

// An operand as lines along k: A's rows, or B's columns. It packs block [k, k + depth) of them.
template <int Width>
struct Lines {
  const Matrix& matrix;
  int64_t line_stride, stride, end, k, depth;

  int64_t half() const { return round_up(depth, 2 * kLanes) / 2; }

  const char* at(int64_t line) const {
    return static_cast<const char*>(matrix.data) +
           (line * line_stride + k * stride) * size_of(matrix.dtype);
  }

  void read(int64_t first, float* to) const {
    with_dtype(matrix.dtype, [&](auto type) {
      pack<Width, type()>(at(first), line_stride, stride, std::min<int64_t>(Width, end - first),
                          depth, to);
    });
  }

  void prepare(int64_t first, bool rough, Strip<Width>& strip, float* spare) const {
    strip.has_pairs = strip.has_floats = false;
    if (!rough) return;
    read(first, spare);
    std::fill(spare + depth * Width, spare + 2 * half() * Width, 0.f);
    strip.has_pairs = strip.narrow(spare, half());
  }

  const float* floats(int64_t first, Strip<Width>& strip) const {
    if (!std::exchange(strip.has_floats, true)) read(first, strip.floats);
    return strip.floats;
  }
};

void multiply(const Gemm& p, int64_t row, int64_t rows, int64_t column, int64_t columns) {
  const auto room = pack_scratch.take(
      {ceil_div(rows, kRows) * int64_t(sizeof(Strip<kRows>)), int64_t(sizeof(Strip<kColumns>))});
  auto* band = reinterpret_cast<Strip<kRows>*>(room[0]);
  auto& strip = *reinterpret_cast<Strip<kColumns>*>(room[1]);
  const int64_t blocks = ceil_div(p.k, p.rough ? kDepth : kDepth / 2);
  const int64_t step = round_up(ceil_div(p.k, blocks), 2 * kLanes);
  for (int64_t k = 0; k < p.k; k += step) {
    const int64_t depth = std::min(step, p.k - k), size = size_of(p.b.dtype);
    const Lines<kRows> a = {p.a, p.a.strides[0], p.a.strides[1], row + rows, k, depth};
    const Lines<kColumns> b = {p.b, p.b.strides[1], p.b.strides[0], column + columns, k, depth};
    for (int64_t m = 0; m < rows; m += kRows)
      a.prepare(row + m, p.rough, band[m / kRows], strip.floats);
    for (int64_t n = column; n < b.end; n += kColumns) {
      b.prepare(n, p.rough, strip, strip.floats);
      for (int64_t i = 0, m = row; m < a.end; ++i, m += kRows) {
        if (b.stride == 1 && i < kColumns)  // the next strip, a line for each tile
          for (int64_t byte = 0; byte < depth * size; byte += kLineBytes)
            prefetch(b.at(n), (kColumns + i) * b.line_stride * size + byte);
        const Target target = {p.c + m * p.c_stride + n, p.c_stride, a.end - m, b.end - n,
                               p.overwrite && k == 0};
        if (band[i].has_pairs && strip.has_pairs) pair_tile(band[i], strip, a.half(), p.alpha, target);
        else float_tile(a.floats(m, band[i]), b.floats(n, strip), depth, p.alpha, target);
      }
    }
  }
}

}  // namespace

void gemm(const Gemm& p, const ThreadPool& pool) {
  const int64_t most_rows = kRows * (p.rough ? kBandStrips : kBandStrips / 2);  // for L2
  const int64_t band = round_up(ceil_div(p.m, ceil_div(p.m, most_rows)), kRows);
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
