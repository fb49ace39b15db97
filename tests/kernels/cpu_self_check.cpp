// Checks the CPU arithmetic without torch, so that it can run under sanitizers and emulators.
// Weights are random bytes in arrays of exactly the right size; the reference reads them one code
// at a time, by each layout's index formula, and multiplies in double precision.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <thread>
#include <vector>

#include "kernels.h"

using namespace qsubclass;

namespace {

std::mt19937 random_bits(0);

int pick(std::initializer_list<int> choices) {
  return choices.begin()[random_bits() % choices.size()];
}
int up_to(int most) { return 1 + random_bits() % most; }

// Floats in any dtype, converted by plain arithmetic.
struct Array {
  Dtype dtype;
  std::vector<uint16_t> halves;

  // Random signs and significands, with sizes from 1/16 to 1.
  Array(Dtype dtype, int64_t count) : dtype(dtype), halves(count * size_of(dtype) / 2) {
    for (uint16_t& half : halves) half = random_bits();
    for (int64_t i = 0; i < count; ++i) {
      uint16_t& top = halves[dtype == Dtype::float32 ? 2 * i + 1 : i];
      if (dtype == Dtype::float16) top = (top & 0x83ff) | (15 - up_to(4)) << 10;
      else top = (top & 0x807f) | (127 - up_to(4)) << 7;
    }
  }

  void set_minus_infinity(int64_t i) {
    if (dtype == Dtype::float32) halves[2 * i] = 0, halves[2 * i + 1] = 0xff80;
    else halves[i] = dtype == Dtype::float16 ? 0xfc00 : 0xff80;
  }

  float operator[](int64_t i) const {
    if (dtype == Dtype::float16) {
      const int exponent = halves[i] >> 10 & 31,
                significand = (halves[i] & 1023) + (exponent ? 1024 : 0);
      return std::ldexp(halves[i] >> 15 ? -significand : significand, std::max(exponent, 1) - 25);
    }
    const uint32_t bits = dtype == Dtype::float32
                              ? uint32_t(halves[2 * i + 1]) << 16 | halves[2 * i]
                              : uint32_t(halves[i]) << 16;
    float value;
    std::memcpy(&value, &bits, 4);
    return value;
  }
};

// Where each layout keeps a code (in bits), a scale (in elements) and a zero (in bits).
struct Positions {
  const Problem& p;
  int64_t n, groups = ceil_div(p.k, p.group_size),
             rows = round_up(n, p.layout == Layout::tiled ? 8 : 64);

  int64_t code_bit(int64_t row, int64_t k, int bit) const {
    const int b = p.bits;
    switch (p.layout) {
      case Layout::plain:
        return row * round_up(p.k * b, 32) + k * b + bit;
      case Layout::int8:
        return (row * p.k + k) * 8 + bit;
      case Layout::blocked: {
        if (b == 5 || b == 6) {
          const int quad = k % 32 / 4, spare = 8 - b, place = (quad - b) * b + bit;
          const int64_t line =
              (row / 16 * ceil_div(p.k, 32) + k / 32) * b + (quad < b ? quad : place / spare);
          return (line * 16 + row % 16) * 32 + k % 4 * 8 + (quad < b ? bit : b + place % spare);
        }
        const int width = b != 3 ? b : bit < 2 ? 2 : 1, skip = b == 3 && bit == 2 ? 2 : 0;
        const int64_t line =
            (row / 16 * ceil_div(p.k, 32) + k / 32) * b + skip + k % 32 * width / 32;
        return (line * 16 + row % 16) * 32 + k % 4 * 8 + k % (32 / width) / 4 * width + bit - skip;
      }
      case Layout::tiled: {
        const int span = 16 * p.inner_k_tiles, thread = row % 8 * 4 + k % 8 / 2;
        const int64_t word =
            ((row / 8 * (p.padded_k / span) + k / span) * 32 + thread) * (span / 32) +
            k % span / 32;
        return word * 32 + (k % 2 * 4 + k % 32 / 8) * 4 + bit;
      }
      case Layout::marlin: {
        const int thread = row % 8 * 4 + k % 8 / 2;
        const int64_t word =
            (k / 16 * rows + row / 64 * 64) * b / 2 + thread * b + row % 64 / (64 / b);
        const int slot = k % 16 / 8 + (b == 4 ? row % 16 / 8 * 2 + k % 2 * 4 : k % 2 * 2);
        return word * 32 + slot * b + bit;
      }
    }
    return -1;
  }

  int64_t scale(int64_t row, int64_t group) const {
    if (p.layout == Layout::blocked) return (row / 16 * groups + group) * 16 + row % 16;
    if (p.layout == Layout::tiled) return 2 * (group * rows + row);
    if (p.layout != Layout::marlin) return row * groups + group;
    if (p.single_group) return row / 32 * 32 + row % 8 / 2 * 8 + row % 32 / 8 * 2 + row % 2;
    return marlin_column(row, group);
  }

  int64_t zero_bit(int64_t row, int64_t group) const {
    if (p.layout != Layout::marlin) return scale(row, group) * (p.layout == Layout::tiled ? 4 : 8);
    const int64_t column = marlin_column(row, group);
    return column / 8 * 32 + (column % 8 / 2 + column % 2 * 4) * 4;
  }

  int64_t marlin_column(int64_t row, int64_t group) const {
    return group * rows + row / 64 * 64 + row % 8 * 8 + row % 64 / 8;
  }

  int64_t padded_rows() const {
    if (p.layout == Layout::tiled || p.layout == Layout::marlin) return rows;
    return p.layout == Layout::blocked ? round_up(n, 16) : n;
  }

  int64_t row_bytes() const {
    if (p.layout == Layout::int8) return p.k;
    if (p.layout == Layout::plain) return round_up(p.k * p.bits, 32) / 8;
    return (p.layout == Layout::blocked ? round_up(p.k, 32) : p.padded_k) * p.bits / 8;
  }
};

Problem random_problem(Layout layout) {
  static const float grid[2] = {0.004f, 21.f};
  Problem p = {};
  p.layout = layout, p.dtype = Dtype(pick({0, 0, 1, 2})), p.weight_count = 1;
  p.m = pick({1, 1, 2, up_to(13), up_to(13), 32 + up_to(12)}),
  p.k = pick({up_to(40), up_to(400), 128});
  int group = p.k;
  p.bits = pick({2, 3, 4, 5, 6, 8});
  if (layout == Layout::blocked) group = pick({32, 64, 96, group});
  if (layout == Layout::plain) group = pick({up_to(70), 32, 64, group});
  if (layout == Layout::int8) p.bits = 8;
  if (layout == Layout::tiled) {
    p.bits = 4, group = pick({32, 64, 128, 256}), p.inner_k_tiles = pick({2, 4, 8});
    p.padded_k = round_up(p.k, std::max(16 * p.inner_k_tiles, group));
  }
  if (layout == Layout::marlin) {
    p.bits = pick({4, 8}), group = pick({32, 64, 128, int(round_up(p.k, 64))});
    p.padded_k = round_up(p.k, std::max(64, group)), p.single_group = p.padded_k == group;
  }
  p.group_size = std::min<int64_t>(group, p.k);
  p.int8_inputs = (layout == Layout::blocked || layout == Layout::int8) && pick({0, 1});
  p.input_grid = layout == Layout::int8 && p.int8_inputs && pick({0, 1}) ? grid : nullptr;
  return p;
}

std::vector<double> effective_row(const Problem& p, const Array& x, int64_t m) {
  std::vector<double> row(p.k);
  for (int64_t k = 0; k < p.k; ++k) row[k] = x[m * p.k + k];
  for (int64_t begin = 0; p.int8_inputs && begin < p.k; begin += p.group_size) {
    const int64_t end = std::min(p.k, begin + p.group_size);
    float top = 0;
    for (int64_t k = begin; k < end; ++k) top = std::max<float>(top, std::abs(row[k]));
    const float scale = p.input_grid ? p.input_grid[0] : top / 127.5f,
                zero = p.input_grid ? p.input_grid[1] : 0;
    for (int64_t k = begin; k < end; ++k)
      row[k] =
          double(std::clamp(std::nearbyint(float(row[k]) / scale + zero), -128.f, 127.f) - zero) *
          scale;
  }
  return row;
}

void run_on_threads(int64_t count, ThreadPool::Body body, void* context) {
  std::vector<std::thread> threads;
  for (int64_t i = 0; i < count; ++i) threads.emplace_back(body, i, i + 1, context);
  for (std::thread& thread : threads) thread.join();
}

double rounding_error(Dtype dtype) {
  return dtype == Dtype::float32 ? 0x1p-24 : dtype == Dtype::float16 ? 0x1p-11 : 0x1p-8;
}

bool check(Problem p) {
  const int64_t n = pick({up_to(20), up_to(150)});
  const Positions at = {p, n};
  const bool marlin = p.layout == Layout::marlin;
  const int64_t grid = at.padded_rows() * at.groups;
  const bool symmetric = pick({0, 1}) || (marlin && p.bits == 8), biased = pick({0, 1});
  std::vector<uint8_t> codes(at.padded_rows() * at.row_bytes()), zeros(marlin ? grid / 2 : grid);
  for (uint8_t& byte : codes) byte = random_bits();
  for (uint8_t& byte : zeros) byte = random_bits() % (marlin ? 256 : 1 << p.bits);
  const Array scales(Dtype(pick({0, 1, 2})), grid * (p.layout == Layout::tiled ? 2 : 1));
  Array x(p.dtype, p.m * p.k), y(p.dtype, p.m * n), bias(p.dtype, n);
  p.x = x.halves.data(), p.y = y.halves.data(), p.y_stride = n;
  p.weights[0] = {codes.data(),
                  scales.halves.data(),
                  symmetric ? nullptr : zeros.data(),
                  biased ? bias.halves.data() : nullptr,
                  scales.dtype,
                  n};
  // A new thread starts without scratch memory, so the sanitizer sees its exact size.
  std::thread(linear, p, ThreadPool{up_to(3), run_on_threads}).join();

  const int flip = p.layout == Layout::int8 ? 128 : 0;
  std::vector<double> weight(n * p.k);
  for (int64_t row = 0; row < n; ++row)
    for (int64_t k = 0; k < p.k; ++k) {
      int code = 0;
      for (int bit = 0; bit < p.bits; ++bit) {
        const int64_t place = at.code_bit(row, k, bit);
        code |= (codes[place / 8] >> place % 8 & 1) << bit;
      }
      const int64_t group = k / p.group_size, place = at.zero_bit(row, group);
      const int zero = symmetric ? 1 << (p.bits - 1)
                                 : (zeros[place / 8] >> place % 8 & ((1 << p.bits) - 1)) ^ flip;
      weight[row * p.k + k] = double((code ^ flip) - zero) * scales[at.scale(row, group)];
    }

  const double rounding = rounding_error(p.dtype);
  if (p.layout == Layout::blocked || p.layout == Layout::int8) {
    const int64_t rows[3] = {n - 1, 0, up_to(n) - 1};
    Array found(p.dtype, 3 * p.k);
    const Lookup table = {p.weights[0], p.layout, p.bits, p.k,    p.group_size, nullptr, {},
                          rows,         3,        found.halves.data(), p.dtype};
    std::thread(lookup, table, ThreadPool{up_to(3), run_on_threads}).join();
    for (int i = 0; i < 3 * p.k; ++i) {
      const double wanted = weight[rows[i / p.k] * p.k + i % p.k];
      if (std::abs(found[i] - wanted) <= 1.001 * rounding * std::abs(wanted)) continue;
      std::printf("lookup at %d bits: y[%d] is %g, not %g\n", p.bits, i, found[i], wanted);
      return false;
    }
  }
  for (int64_t m = 0; m < p.m; ++m) {
    const std::vector<double> inputs = effective_row(p, x, m);
    for (int64_t row = 0; row < n; ++row) {
      double expected = biased ? bias[row] : 0, size = 1;
      for (int64_t k = 0; k < p.k; ++k) {
        expected += inputs[k] * weight[row * p.k + k];
        size += std::abs(weight[row * p.k + k]);
      }
      const double actual = y[m * n + row];
      if (std::abs(actual - expected) <= 3e-7 * size + rounding * std::abs(expected)) continue;
      std::printf(
          "layout %d, %d bits, group %d, int8 inputs %d, m %d, n %d, k %d: y[%d, %d] is %g, not "
          "%g\n",
          int(p.layout), p.bits, int(p.group_size), p.int8_inputs, int(p.m), int(n), int(p.k),
          int(m), int(row), actual, expected);
      return false;
    }
  }
  return true;
}

bool check_dense() {
  const Dtype dtype = Dtype(pick({0, 1, 2}));
  const int m = pick({1, up_to(9), 70}), n = up_to(150), k = up_to(200);
  Array x(dtype, m * k), weight(dtype, n * k), bias(dtype, n), y(dtype, m * n);
  const Dense problem = {
      x.halves.data(), weight.halves.data(), bias.halves.data(), y.halves.data(), dtype, m, n, k};
  std::thread(dense_linear, problem, ThreadPool{up_to(3), run_on_threads}).join();
  for (int i = 0; i < m * n; ++i) {
    double wanted = bias[i % n];
    for (int j = 0; j < k; ++j) wanted += double(x[i / n * k + j]) * weight[i % n * k + j];
    if (std::abs(y[i] - wanted) <= 3e-7 * k + rounding_error(dtype) * std::abs(wanted)) continue;
    std::printf("dense m %d, n %d, k %d: y[%d] is %g, not %g\n", m, n, k, i, y[i], wanted);
    return false;
  }
  return true;
}

bool check_gemm() {
  const int m = pick({up_to(9), up_to(70)}), n = up_to(150), k = pick({up_to(40), up_to(600)});
  const Array a(Dtype(pick({0, 1, 2})), m * k), b(Dtype(pick({0, 1, 2})), k * n);
  const bool turn_a = pick({0, 1}), turn_b = pick({0, 1}), rough = pick({0, 1, 1});
  std::vector<float> c(m * n, 1);
  const Matrix left = {a.halves.data(), a.dtype, {turn_a ? 1 : k, turn_a ? m : 1}};
  const Matrix right = {b.halves.data(), b.dtype, {turn_b ? 1 : n, turn_b ? k : 1}};
  const Gemm problem = {left, right, c.data(), n, m, n, k, -2, bool(k % 2), rough};
  std::thread(gemm, problem, ThreadPool{up_to(3), run_on_threads}).join();
  for (int i = 0; i < m * n; ++i) {
    double wanted = !problem.overwrite;
    for (int j = 0; j < k; ++j)
      wanted -= 2. * a[i / n * left.strides[0] + j * left.strides[1]] *
                b[j * right.strides[0] + i % n * right.strides[1]];
    if (std::abs(c[i] - wanted) <= (rough ? 4e-4 * std::sqrt(k) : 6e-7 * k)) continue;
    std::printf("gemm m %d, n %d, k %d: c[%d] is %g, not %g\n", m, n, k, i, c[i], wanted);
    return false;
  }
  return true;
}

std::vector<float> some(int size) {
  const Array array(Dtype::float32, size);
  std::vector<float> values(size);
  std::memcpy(values.data(), array.halves.data(), size * sizeof(float));
  return values;
}

bool check_rounding() {
  const int count = up_to(40), n = up_to(150), grids = up_to(3);
  const auto values = some(count * n), anchors = some(count * n), scales = some(grids * n);
  const auto feedback = some(count * count), shifts = some(grids * n);
  std::vector<float> costs(count, 1), nearest(1 << 16, 1), levels(count * n), errors(count * n);
  std::vector<float> chosen(n);
  std::fill(nearest.begin() + (1 << 15), nearest.end(), -1);
  const bool signs = pick({0, 1});
  const Rounding problem = {values.data(), anchors.data(), feedback.data(), costs.data(),
                            scales.data(), shifts.data(), signs ? nearest.data() : nullptr,
                            -8, 7, levels.data(), errors.data(), chosen.data(), count, n, grids};
  std::thread(round_columns, problem, ThreadPool{up_to(3), run_on_threads}).join();
  for (int at = 0; at < count * n; ++at) {
    const int j = at / n, row = at % n, grid = int(chosen[row]) * n + row;
    double value = values[at];
    for (int i = 0; i < j; ++i) value += double(feedback[j * count + i]) * errors[i * n + row];
    const double exact = (value + shifts[grid]) / scales[grid];
    const bool right = signs ? levels[at] * exact > -1e-3
                             : std::abs(levels[at] - std::clamp(exact, -8.0, 7.0)) < 0.501;
    if (right && std::abs(anchors[at] - levels[at] * scales[grid] + shifts[grid] - errors[at]) < 1e-5)
      continue;
    std::printf("rounding %d x %d: level %d is %g, for %g\n", count, n, at, levels[at], exact);
    return false;
  }
  return true;
}

const NumberType kTypes[] = {
#include "number_types.inc"
};

// Entry (i, j) of the rotation's matrix for k columns.
double hadamard_entry(int64_t k, int64_t size, int64_t i, int64_t j) {
  int64_t start = 0;
  for (;; size /= 2) {
    const int64_t end = start + (k - start) / size * size;
    if (i < end) break;
    start = end;
  }
  if (j < start || (i - start) / size != (j - start) / size) return 0;
  return (__builtin_parity((i - start) % size & (j - start) % size) ? -1 : 1) / std::sqrt(size);
}

// A product and a lookup with a number type, and perhaps a rotation.
bool check_type(const NumberType& type) {
  Problem p = {};
  p.layout = Layout::blocked, p.dtype = Dtype::float32, p.weight_count = 1, p.type = &type;
  p.m = pick({1, 2, up_to(13), 24 + up_to(12)}), p.k = pick({up_to(100), 256 + up_to(80)});
  p.bits = type.bits, p.int8_inputs = pick({0, 1});
  const int64_t size = type.group_size ? type.group_size : pick({32, 64});
  p.group_size = size < 0 ? p.k : std::min(size, p.k);
  const int64_t n = up_to(80), blocks = ceil_div(n, 16);
  const Positions at = {p, n};
  const int64_t floats = type.float_count(p.k, at.groups), row_bytes = type.row_bytes(p.k, at.groups);
  const Array outer(type.floats, blocks * floats * 16);
  const int64_t float_bytes = floats * 16 * size_of(type.floats);
  std::vector<uint8_t> codes(at.padded_rows() * at.row_bytes()), scales(blocks * row_bytes * 16);
  for (uint8_t& byte : codes) byte = random_bits() & (type.width || type.bits < 8 ? 255 : 0xf7);
  for (uint8_t& byte : scales)
    byte = type.code == ScaleCode::e8m0 ? 120 + up_to(9) : random_bits() % (type.code == ScaleCode::e4m3 ? 127 : 256);
  for (int64_t block = 0; float_bytes && block < blocks; ++block)
    std::memcpy(&scales[block * row_bytes * 16], &outer.halves[block * float_bytes / 2], float_bytes);
  std::vector<int8_t> signs(p.k);
  for (int8_t& sign : signs) sign = pick({1, -1});
  if (!p.int8_inputs && pick({0, 1})) p.rotation = {pick({16, 64, 256}), signs.data()};

  std::vector<double> weight(n * p.k), stored(p.k);
  for (int64_t row = 0; row < n; ++row) {
    for (int64_t k = 0; k < p.k; ++k) {
      int code = 0;
      for (int bit = 0; bit < p.bits; ++bit) {
        const int64_t place = at.code_bit(row, k, bit);
        code |= (codes[place / 8] >> place % 8 & 1) << bit;
      }
      const int64_t group = k / p.group_size, each = 1 + type.has_offsets;
      const int64_t run = type.code == ScaleCode::floats ? group : type.block > 0 ? k / type.block : 0;
      const auto number = [&](int i) { return outer[(row / 16 * floats + run * each + i) * 16 + row % 16]; };
      const auto byte = [&](int64_t i) { return scales[row / 16 * row_bytes * 16 + float_bytes + i * 16 + row % 16]; };
      const double level = type.levels[code];
      switch (type.code) {
        case ScaleCode::floats: stored[k] = level * number(0) - (type.has_offsets ? number(1) : 0); break;
        case ScaleCode::integer: stored[k] = level * int8_t(byte(group)) * number(0); break;
        case ScaleCode::shifted: stored[k] = (level - byte(group) % 4) * (int8_t(byte(group)) >> 2) * number(0); break;
        case ScaleCode::pairs: stored[k] = level * byte(2 * group) * number(0) - byte(2 * group + 1) * number(1); break;
        case ScaleCode::nibbles: stored[k] = level * (byte(group) % 16) * number(0) - byte(group) / 16 * number(1); break;
        case ScaleCode::e8m0: stored[k] = std::ldexp(level, byte(group) - 127); break;
        case ScaleCode::e4m3: {
          const int e = byte(group) / 8, m = byte(group) % 8;
          stored[k] = level * std::ldexp(m + (e ? 8 : 0), std::max(e, 1) - 10) * number(0);
        }
      }
    }
    const int64_t block = p.rotation.block;
    for (int64_t k = 0; k < p.k; ++k) {
      double& value = weight[row * p.k + k] = block ? 0 : stored[k];
      for (int64_t j = k / (block ? block : 1) * block; block && j < std::min(p.k, k + block); ++j)
        value += signs[k] * hadamard_entry(p.k, block, k, j) * stored[j];
    }
  }

  Array x(p.dtype, p.m * p.k), y(p.dtype, p.m * n), found(p.dtype, p.k);
  p.x = x.halves.data(), p.y = y.halves.data(), p.y_stride = n;
  p.weights[0] = {codes.data(), scales.data(), nullptr, nullptr, Dtype::float32, n};
  std::thread(linear, p, ThreadPool{up_to(3), run_on_threads}).join();
  const int64_t last = n - 1;
  const Lookup table = {p.weights[0], p.layout, p.bits, p.k, p.group_size, &type, p.rotation,
                        &last, 1, found.halves.data(), p.dtype};
  std::thread(lookup, table, ThreadPool{1, run_on_threads}).join();
  bool right = true;
  for (int64_t m = 0; m < p.m; ++m) {
    const std::vector<double> inputs = effective_row(p, x, m);
    for (int64_t row = 0; row < n; ++row) {
      double expected = 0, total = 1e-9;
      for (int64_t k = 0; k < p.k; ++k)
        expected += inputs[k] * weight[row * p.k + k], total += std::abs(weight[row * p.k + k]);
      right &= std::abs(y[m * n + row] - expected) <= 3e-6 * total;
      for (int64_t k = 0; row == last && k < p.k; ++k)
        right &= std::abs(found[k] - weight[row * p.k + k]) <= 1e-6 * total;
    }
  }
  if (!right)
    std::printf("%s, rotation %d, int8 inputs %d, m %d, n %d, k %d\n", type.name,
                int(p.rotation.block), p.int8_inputs, int(p.m), int(n), int(p.k));
  return right;
}

bool check_attention() {
  const auto any_dtype = [] { return Dtype(pick({0, 1, 2})); };
  const int key_heads = up_to(3), group = up_to(3), heads = key_heads * group, length = up_to(300),
            size = up_to(80), width = pick({64, up_to(80)}), queries = pick({1, up_to(6), 35});
  const Dtype dtype = any_dtype();
  Array q(dtype, heads * queries * size), y(dtype, heads * queries * width),
      k(any_dtype(), key_heads * length * size), v(any_dtype(), key_heads * length * width),
      mask(dtype, queries * length);
  const bool boolean = pick({0, 1}), holes = pick({0, 1});
  std::vector<uint8_t> visible(queries * length, 1);
  for (int t = 0; t < queries; ++t)
    for (int s = 1, used = up_to(length); s < length; ++s)
      if (s >= used || (holes && pick({0, 0, 1})))
        visible[t * length + s] = 0, mask.set_minus_infinity(t * length + s);
  const auto strided = [](Array& array, int rows, int last) {
    return Strided{array.halves.data(), {0, rows * last, last}, array.dtype, false};
  };
  Attention a = {strided(q, queries, size), strided(k, length, size), strided(v, length, width),
                 strided(mask, 0, length), y.halves.data()};
  if (boolean) a.mask.data = visible.data(), a.mask.boolean = true;
  a.batch = 1, a.heads = heads, a.key_heads = key_heads, a.queries = queries, a.positions = length;
  a.head_size = size, a.value_size = width, a.scale = 0.5f;
  std::thread(decode_attention, a, ThreadPool{up_to(3), run_on_threads}).join();

  for (int row = 0; row < heads * queries; ++row) {
    std::vector<double> expected(width);
    double sum = 0;
    for (int s = 0; s < length; ++s) {
      const int at = row / queries / group * length + s, place = row % queries * length + s;
      if (!visible[place]) continue;
      double dot = 0;
      for (int d = 0; d < size; ++d) dot += double(q[row * size + d]) * k[at * size + d];
      const double weight = std::exp(0.5 * dot + (boolean ? 0 : mask[place]));
      for (int d = 0; d < width; ++d) expected[d] += weight * v[at * width + d];
      sum += weight;
    }
    for (int d = 0; d < width; ++d) {
      const double wanted = expected[d] / sum, actual = y[row * width + d];
      if (std::abs(actual - wanted) <= 1e-6 + rounding_error(dtype) * std::abs(wanted)) continue;
      std::printf("attention over %d by %d: y[%d, %d] is %g, not %g\n", length, size, row, d,
                  actual, wanted);
      return false;
    }
  }
  return true;
}

}  // namespace

int main() {
  constexpr int kProblems = 600;
  int failures = 0;
  for (int i = 0; i < kProblems; ++i)
    failures += !(i % 11 == 0   ? check_attention()
                  : i % 23 == 0 ? check_dense()
                  : i % 29 == 0 ? check_gemm()
                  : i % 37 == 0 ? check_rounding()
                  : i % 3 == 0  ? check_type(kTypes[i / 3 % std::size(kTypes)])
                                : check(random_problem(Layout(i % 5))));
  std::printf("%d of %d results are right\n", kProblems - failures, kProblems);
  return failures != 0;
}
