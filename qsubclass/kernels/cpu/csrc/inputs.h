// Brings rows of x into the order and number format that the register tiles read.
#pragma once

#include <array>
#include <cmath>

#include "dot.h"
#include "panel.h"

namespace qsubclass {

enum class Format {
  floats,  // float32
  digits,  // 24-bit fixed point a group, as three int8 rows whose results are summed
  int8,    // rounded: on a given grid, or with one scale a group
};

constexpr int kDigits = 3;
// The longest group whose sum of int8 x int8 products cannot overflow an int32.
constexpr int64_t kMaxIntegerGroup = (1 << 17) - 1;
// One outlier sets the unit for its whole group of g values. Their rounding errors then add up to
// at most 2^-22 * sqrt(g / 12) of its size, which is under 1e-5 up to here.
constexpr int64_t kMaxDigitGroup = 1 << 14;

// What the integer tiles know of one group of one int8 row.
struct GroupSummary {
  float scale;     // NaN if the group holds a NaN or an infinity
  float sum;       // of its int8 values
  uint32_t start;  // offset * sum: a dot product that starts here has its codes centered
};

// Rows are dealt to tiles of `height` (the last may be lower). A tile's values are
// [steps, its height, step_bytes], and its summaries [groups, its height].
struct Inputs {
  int64_t rows;  // counting each digit
  int height;
  int step_bytes;  // 32 for int8, 64 for a kSplit dot product, 128 for floats
  int offset;      // see GroupSummary::start
  char* values;
  GroupSummary* summaries;

  int height_from(int64_t first_row) const { return std::min<int64_t>(height, rows - first_row); }
  const char* tile(const Geometry& shape, int64_t first_row) const {
    return values + first_row * shape.steps * step_bytes;
  }
};

// Where one row's steps and groups go.
struct RowSlot {
  char* values;
  GroupSummary* summaries;
  int64_t height;
  int step_bytes, offset;

  RowSlot(const Inputs& inputs, const Geometry& shape, int64_t row)
      : step_bytes(inputs.step_bytes), offset(inputs.offset) {
    const int64_t within = row % inputs.height, first = row - within;
    values = inputs.values + (first * shape.steps + within) * step_bytes;
    summaries = inputs.summaries + first * shape.groups + within;
    height = inputs.height_from(first);
  }

  char* at(uint64_t k) const { return values + k / kStep * height * step_bytes + k % kStep; }

  void summarize(int64_t group, float scale, Ints sums) const {
    const uint32_t sum = lane_sum((Words)sums);
    summaries[group * height] = {scale, float(int32_t(sum)), sum * offset};
  }

  // Once the row's int8 values are written, widens them for a kSplit dot product.
  void split_if_wanted(const Geometry& shape) const {
    if constexpr (!Dot<8>::kSplit) return;  // then no narrower width splits either
    constexpr int kBytes = std::min<int>(sizeof(Shorts), kStep);
    typedef int16_t Pairs __attribute__((vector_size(kBytes)));
    typedef uint16_t UnsignedPairs __attribute__((vector_size(kBytes)));
    for (int64_t k = 0; step_bytes == 2 * kStep && k < shape.steps * kStep; k += kBytes) {
      const Pairs pairs = load<Pairs>(at(k));
      store(at(k), (Pairs)((UnsignedPairs)pairs << 8) >> 8);
      store(at(k) + kStep, pairs >> 8);
    }
  }
};

// Writes a row as steps * 32 floats, zero in the gaps. Position i of a step takes its k = order[i].
inline void read_row(const char* x, Dtype dtype, Geometry shape, const uint8_t* order, float* row) {
  const bool gaps = shape.has_gaps();
  for (int64_t run = 0; run < (gaps ? shape.groups : 1); ++run) {
    const int64_t length = gaps ? shape.length(run) : shape.k;
    const char* from = x + run * shape.group_size * size_of(dtype);
    float* to = row + shape.begin(run);
    int64_t k = 0;
    for (; k + kLanes <= length; k += kLanes)
      store(to + k, load_floats(from + k * size_of(dtype), dtype));
    for (; k < round_up(length, kStep); k += kLanes)
      store(to + k,
            k < length ? load_some(from + k * size_of(dtype), dtype, length - k) : Floats{});
  }
  for (int64_t step = 0; order && step < shape.steps; ++step) {
    float natural[kStep];
    std::memcpy(natural, row + step * kStep, sizeof natural);
    for (int i = 0; i < kStep; ++i) row[step * kStep + i] = natural[order[i]];
  }
}

// max|x|, or NaN if any value is not finite. Compared as integers, NaN ranks above infinity.
QS_INLINE float largest(const float* row, int64_t begin, int64_t end) {
  Ints top = {};
  for (int64_t k = begin; k < end; k += kLanes) top = larger(top, load<Ints>(row + k) & 0x7fffffff);
  const int32_t bits = lane_max(top);
  return bits < 0x7f800000 ? load<float>(&bits) : NAN;
}

inline void write_floats(const float* row, const Geometry& shape, const RowSlot& slot) {
  for (int64_t k = 0; k < shape.steps * kStep; k += kStep)
    std::memcpy(slot.at(k), row + k, kStep * sizeof(float));
}

// The step of int8 inputs: the grid's, or else max|x| / 127.5. NaN if the group is not finite.
QS_INLINE float int8_scale(const float* row, const Geometry& shape, int64_t group,
                           const float* grid) {
  const float top = largest(row, shape.begin(group), shape.end(group));
  return grid && top == top ? grid[0] : top / 127.5f;
}

// xq = clamp(round(x / scale + zero), -128, 127)
QS_INLINE Ints int8_codes(Floats x, float scale, float zero) {
  Floats value = x / (scale == 0 ? 1 : scale) + zero;
  value = value > -128.f ? value : splat(-128.f);  // NaN too
  return round_to_ints(value < 127.f ? value : splat(127.f));
}

// Leaves in the row what its int8 codes stand for.
inline void round_as_int8(float* row, const Geometry& shape, const float* grid) {
  const float zero = grid ? grid[1] : 0;
  for (int64_t group = 0, k = 0; group < shape.groups; ++group)
    for (const float scale = int8_scale(row, shape, group, grid); k < shape.end(group);
         k += kLanes)
      store(row + k,
            (to_floats((Words)int8_codes(load<Floats>(row + k), scale, zero)) - zero) * scale);
}

inline void write_int8(const float* row, Geometry shape, const float* grid, RowSlot slot) {
  // Scales first, in a loop of their own: a group's maximum and division are a long chain.
  for (int64_t group = 0; group < shape.groups; ++group)
    slot.summaries[group * slot.height].scale = int8_scale(row, shape, group, grid);
  const float zero = grid ? grid[1] : 0;
  for (int64_t group = 0; group < shape.groups; ++group) {
    const float scale = slot.summaries[group * slot.height].scale;
    const int64_t end = shape.end(group);
    Ints sums = {};
    for (int64_t k = shape.begin(group); k < end; k += kLanes) {
      const Ints codes = int8_codes(load<Floats>(row + k), scale, zero);
      store_int8(slot.at(k), codes);
      sums += codes;
    }
    slot.summarize(group, scale, sums);
  }
  slot.split_if_wanted(shape);
}

// Tells whether fixed point is as good as float32 for a row. A group's largest value sets the
// rounding error of all the others, and its own weight may be zero. So those largest values must
// not tower over the usual one: the geometric mean of the rest, zeros aside.
class Spread {
 public:
  QS_INLINE void add(Floats values) {
    const Ints exponents = (Ints)((Words)values << 1 >> 24);
    exponents_ += exponents, zeros_ -= exponents == 0;
  }

  QS_INLINE void add_largest(float top) {
    const int32_t exponent = load<uint32_t>(&top) << 1 >> 24;
    squares_ += double(top) * top, top_exponents_ += exponent, tops_ += exponent != 0;
  }

  // The error is then under 1e-5 of a product of usual values, or lost in a 16-bit result.
  bool is_narrow(const Geometry& shape, Dtype dtype) const {
    const int64_t count = shape.end(shape.groups - 1) - lane_sum((Words)zeros_) - tops_;
    if (count == 0) return true;
    const int room = dtype == Dtype::float32 ? 8 : dtype == Dtype::float16 ? 12 : 15;
    const float usual = float(lane_sum((Words)exponents_) - top_exponents_) / count - 127;
    return !(std::log2(squares_ / shape.groups) > 2 * (usual + room));  // NaN stays NaN anyway
  }

 private:
  Ints exponents_ = {}, zeros_ = {};
  double squares_ = 0;
  int64_t top_exponents_ = 0, tops_ = 0;
};

// x = unit * (d0 + 256 d1 + 65536 d2) with int8 digits, to within unit / 2. The unit is the least
// power of two that lets the group's largest value fit: one or two of its float32 ulps.
inline Spread write_digits(const float* row, Geometry shape, std::array<RowSlot, kDigits> slots) {
  Spread spread;
  for (int64_t group = 0; group < shape.groups; ++group) {
    const int64_t begin = shape.begin(group), end = shape.end(group);
    const float top = largest(row, begin, end);
    // Adding 2^-6 to the significand keeps the top digit under 128 after carries.
    const int32_t exponent = std::max((load<int32_t>(&top) + 0x20000) >> 23, 23) - 22;
    const int32_t unit_bits = exponent << 23, inverse_bits = (254 - exponent) << 23;
    const bool finite = top == top;
    Ints sums[kDigits] = {};
    spread.add_largest(top);
    for (int64_t k = begin; k < end; k += kLanes) {
      spread.add(load<Floats>(row + k));
      Ints rest =
          finite ? round_to_ints(load<Floats>(row + k) * load<float>(&inverse_bits)) : Ints{};
      QS_UNROLLED (int d = 0; d < kDigits; ++d) {
        const Ints digit = (Ints)((Words)rest << 24) >> 24;
        store_int8(slots[d].at(k), digit);
        sums[d] += digit;
        rest = (rest - digit) >> 8;
      }
    }
    // 0 and NaN stand for themselves: the least unit would make slow, subnormal products.
    const float unit = top > 0 ? load<float>(&unit_bits) : top;
    QS_UNROLLED (int d = 0; d < kDigits; ++d)
      slots[d].summarize(group, unit * (1 << 8 * d), sums[d]);
  }
  for (const RowSlot& slot : slots) slot.split_if_wanted(shape);
  return spread;
}

}  // namespace qsubclass
