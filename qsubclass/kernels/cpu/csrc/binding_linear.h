// The torch side of a product with one packed weight.
#pragma once

#include "binding.h"
#include "binding_bfloat16.h"
#include "binding_grouped.h"
#include "binding_types.h"

namespace qsubclass {

// One call of a linear op: collects checked arguments into a Problem, then runs it.
class Call {
 public:
  Call(Layout layout, const Tensor& x, int64_t bits, int64_t group_size, bool int8_inputs,
       const Wide& wide = {})
      : x_(x), group_size_(group_size) {
    problem_.layout = layout;
    if (!x.is_cpu()) fail("x must be on the CPU, like the weight");
    problem_.dtype = float_dtype("x", x);
    if (x.dim() == 0 || x.size(x.dim() - 1) == 0)
      fail("x must be [..., K] with K > 0, not " + show(x.sizes()));
    const int64_t k = problem_.k = x.size(x.dim() - 1);
    problem_.m = x.numel() / k;
    if (wide.type) wide.check_grid(bits, group_size, false);
    else check_scheme(bits, group_size);
    problem_.type = wide.type, problem_.rotation = wide.checked_rotation(k);
    problem_.bits = bits;
    problem_.group_size = group_size == -1 ? k : std::min(group_size, k);
    problem_.int8_inputs = int8_inputs;
    if (int8_inputs && layout != Layout::blocked && layout != Layout::int8)
      fail("int8_inputs needs the blocked or the int8 layout");
  }

  void set_input_grid(const Tensor& grid) {
    if (problem_.layout != Layout::int8 || !problem_.int8_inputs)
      fail("input_grid needs the int8 layout and int8_inputs");
    problem_.input_grid =
        static_cast<const float*>(data("input_grid", grid, ScalarType::Float, {2}));
  }

  void add_weight(const Tensor& codes, const Tensor& scales, const MaybeTensor& zeros,
                  const MaybeTensor& bias, int64_t n) {
    if (n < 0 || n > kMaxSize) fail("n must be a number of outputs, not " + std::to_string(n));
    Weight& weight = problem_.weights[problem_.weight_count++];
    weight.n = n;
    const NumberType* type = problem_.type;
    if (type && zeros) fail("a number type takes no zeros");
    weight.scale_dtype = type ? Dtype::float32 : float_dtype("scales", scales);
    const auto expect = [&](ScalarType code_type, Shape code_shape, Shape scale_shape,
                            ScalarType zero_type, Shape zero_shape) {
      weight.codes = data("codes", codes, code_type, code_shape);
      weight.scales = data("scales", scales, type ? ScalarType::Byte : scales.scalar_type(), scale_shape);
      if (zeros) weight.zeros = data("zeros", *zeros, zero_type, zero_shape);
    };
    constexpr ScalarType int32 = ScalarType::Int, uint8 = ScalarType::Byte, int8 = ScalarType::Char;
    const int64_t k = problem_.k, bits = problem_.bits, groups = ceil_div(k, problem_.group_size);
    switch (problem_.layout) {
      case Layout::blocked: {
        const Shape grid = {ceil_div(n, 16), type ? type->row_bytes(k, groups) : groups, 16};
        expect(int32, {ceil_div(n, 16), ceil_div(k, 32) * bits, 16}, grid, uint8, grid);
        break;
      }
      case Layout::plain:
        expect(int32, {n, ceil_div(k * bits, 32)}, {n, groups}, uint8, {n, groups});
        break;
      case Layout::int8:
        expect(int8, {n, k}, {n}, int8, {n});
        break;
      case Layout::tiled: {
        const int64_t words = codes.dim() == 4 ? codes.size(3) : 0;
        if (words != 1 && words != 2 && words != 4)
          fail("codes must have 4 axes, the last of size 1, 2 or 4, not " + show(codes.sizes()));
        problem_.inner_k_tiles = 2 * words;
        problem_.padded_k = round_up(k, std::max(32 * words, group_size_));
        const int64_t rows = round_up(n, 8), stored = problem_.padded_k / group_size_;
        expect(int32, {rows / 8, problem_.padded_k / (32 * words), 32, words}, {stored, rows, 2},
               uint8, {stored, rows});
        break;
      }
      case Layout::marlin: {
        if (zeros && bits != 4) fail("zeros need 4 bits");
        const int64_t rows = round_up(n, 64),
                      padded_k = round_up(k, std::max<int64_t>(64, group_size_));
        const int64_t stored = group_size_ == -1 ? 1 : padded_k / group_size_;
        problem_.single_group = stored == 1;
        expect(int32, {padded_k / 16, rows * bits / 2}, {stored, rows}, int32, {stored, rows / 8});
        break;
      }
    }
    if (bias) {
      if (!bias->is_contiguous()) copies_.push_back(torch::stable::contiguous(*bias));
      weight.bias =
          data("bias", bias->is_contiguous() ? *bias : copies_.back(), x_.scalar_type(), {n});
    }
    spans_[problem_.weight_count - 1] = {weight.codes, n * k * bits / 8};
    width_ += n;
  }

  int64_t width() const { return width_; }

  // Whether a weight with this rotation can share the call's prepared inputs.
  bool rotates_as(const Wide& wide) const {
    const Rotation ours = problem_.rotation, theirs = wide.checked_rotation(problem_.k);
    return ours.block == theirs.block &&
           (!ours.block || !std::memcmp(ours.signs, theirs.signs, problem_.k));
  }

  // Fills width() columns of y, from `column` on.
  void run(const Tensor& y, int64_t column) {
    if (!y.numel()) return;
    const Tensor x = x_.is_contiguous() ? x_ : torch::stable::contiguous(x_);
    problem_.x = x.const_data_ptr();
    problem_.y = static_cast<char*>(y.mutable_data_ptr()) + column * size_of(problem_.dtype);
    problem_.y_stride = y.size(y.dim() - 1);
    if (Team::current) Team::current->will_read(spans_, problem_.weight_count);
    (suits_bfloat16(problem_) ? multiply_in_bfloat16 : linear)(problem_, torch_threads());
  }

 private:
  static constexpr int64_t kMaxSize = int64_t(1) << 40;  // keeps the shape arithmetic in range

  [[noreturn]] void fail(const std::string& cause) const {
    throw std::runtime_error(std::string("qsubclass::") + kLayoutNames[int(problem_.layout)] +
                             "_linear: " + cause);
  }

  void check_scheme(int64_t bits, int64_t size) const {
    const auto require = [&](bool valid, const char* choices) {
      if (!valid)
        fail(std::string("takes ") + choices + ", not bits=" + std::to_string(bits) +
             " with group_size=" + std::to_string(size));
    };
    const bool any_bits = is_width(bits);
    const bool small_power = size == 32 || size == 64 || size == 128;
    switch (problem_.layout) {
      case Layout::blocked:
        return require(any_bits && (size == -1 || (size > 0 && size % 32 == 0)),
                       "2, 3, 4, 5, 6 or 8 bits with group_size -1 or a multiple of 32");
      case Layout::plain:
        return require(any_bits && (size == -1 || size > 0),
                       "2, 3, 4, 5, 6 or 8 bits with group_size -1 or above 0");
      case Layout::tiled:
        return require(bits == 4 && (small_power || size == 256),
                       "4 bits with group_size 32, 64, 128 or 256");
      case Layout::marlin:
        return require((bits == 4 || bits == 8) && (small_power || size == -1),
                       "4 or 8 bits with group_size 32, 64, 128 or -1");
      case Layout::int8:
        return require(bits == 8 && size == -1, "8 bits with group_size -1");
    }
  }

  Dtype float_dtype(const char* name, const Tensor& tensor) const {
    if (const auto dtype = dtype_of(tensor)) return *dtype;
    fail(std::string(name) + " must be Float, BFloat16 or Half, not " + show(tensor.scalar_type()));
  }

  const void* data(const char* name, const Tensor& tensor, ScalarType type, Shape shape) const {
    if (!tensor.is_cpu()) fail(std::string(name) + " must be on the CPU, like x");
    if (tensor.scalar_type() != type)
      fail(std::string(name) + " must be " + show(type) + ", not " + show(tensor.scalar_type()));
    const auto sizes = tensor.sizes();
    if (!std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end()))
      fail(std::string(name) + " has shape " + show(sizes) + ", but x of shape " +
           show(x_.sizes()) + " and this n, bits and group_size need " + show(shape));
    if (!tensor.is_contiguous())
      fail(std::string(name) + " must be contiguous, but has strides " + show(tensor.strides()));
    const void* pointer = tensor.const_data_ptr();
    if (!pointer && tensor.numel()) fail(std::string(name) + " has no storage");
    return pointer;
  }

  const Tensor& x_;
  const int64_t group_size_;  // as given, which decides the padding
  Problem problem_ = {};
  Team::Span spans_[kMaxWeights];
  int64_t width_ = 0;
  std::vector<Tensor> copies_;
};

template <Layout layout>
inline Tensor layout_linear(const Tensor& x, const Tensor& codes, const Tensor& scales,
                     const MaybeTensor& zeros, const MaybeTensor& bias,
                     const MaybeTensor& input_grid, int64_t n, int64_t bits, int64_t group_size,
                     bool int8_inputs) {
  Call call(layout, x, bits, group_size, int8_inputs);
  if (input_grid) call.set_input_grid(*input_grid);
  call.add_weight(codes, scales, zeros, bias, n);
  Tensor y = new_like(x, call.width());
  call.run(y, 0);
  return y;
}

inline Tensor wide_linear(const Tensor& x, const Tensor& codes, const Tensor& scales,
                   const MaybeTensor& zeros, const MaybeTensor& signs, int64_t n,
                   int64_t bits, int64_t group_size, std::string type, int64_t rotation,
                   bool int8_inputs, const MaybeTensor& bias) {
  Call call(Layout::blocked, x, bits, group_size, int8_inputs, {type, rotation, signs});
  call.add_weight(codes, scales, zeros, bias, n);
  Tensor y = new_like(x, call.width());
  call.run(y, 0);
  return y;
}

inline Tensor wide_grouped_linear(const Tensor& x, const Tensor& ends, const Tensor& codes,
                           const Tensor& scales, const MaybeTensor& zeros,
                           const MaybeTensor& signs, int64_t n, int64_t bits,
                           int64_t group_size, std::string type, int64_t rotation,
                           bool int8_inputs) {
  return each_expert(x, ends, codes, n, [&](const Tensor& rows, const auto& its) {
    return wide_linear(rows, *its(codes), *its(scales), its(zeros), its(signs), n, bits,
                       group_size, type, rotation, int8_inputs, std::nullopt);
  });
}

}  // namespace qsubclass
