// Registers the CPU kernels with torch, through its stable ABI. Everything that the arithmetic
// assumes about a tensor is checked here.
#include "binding.h"

#include "binding_bfloat16.h"
#include "binding_direct.h"
#include "binding_grouped.h"
#include "binding_lookup.h"
#include "binding_rounding.h"

namespace qsubclass {
namespace {

// A contiguous tensor like `model`, but for the size of its last axis.
Tensor new_like(const Tensor& model, int64_t last_size) {
  const auto leading = model.sizes();
  std::vector<int64_t> sizes(leading.begin(), leading.end());
  sizes.back() = last_size;
  return new_tensor(sizes, model.scalar_type());
}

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
Tensor layout_linear(const Tensor& x, const Tensor& codes, const Tensor& scales,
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

Tensor wide_linear(const Tensor& x, const Tensor& codes, const Tensor& scales,
                   const MaybeTensor& zeros, const MaybeTensor& signs, int64_t n,
                   int64_t bits, int64_t group_size, std::string type, int64_t rotation,
                   bool int8_inputs, const MaybeTensor& bias) {
  Call call(Layout::blocked, x, bits, group_size, int8_inputs, {type, rotation, signs});
  call.add_weight(codes, scales, zeros, bias, n);
  Tensor y = new_like(x, call.width());
  call.run(y, 0);
  return y;
}

Tensor wide_grouped_linear(const Tensor& x, const Tensor& ends, const Tensor& codes,
                           const Tensor& scales, const MaybeTensor& zeros,
                           const MaybeTensor& signs, int64_t n, int64_t bits,
                           int64_t group_size, std::string type, int64_t rotation,
                           bool int8_inputs) {
  return each_expert(x, ends, codes, n, [&](const Tensor& rows, const auto& its) {
    return wide_linear(rows, *its(codes), *its(scales), its(zeros), its(signs), n, bits,
                       group_size, type, rotation, int8_inputs, std::nullopt);
  });
}

// Up to three blocked weights on one input: one Call for each run that is alike.
class Merged {
 public:
  using Scheme = std::array<int64_t, 5>;  // bits, group size, int8 inputs, number type, rotation

  Merged(const Tensor& x, Scheme usual, int64_t numbers) : x_(x), usual_(usual), numbers_(numbers) {}

  void add(const Tensor& codes, const Tensor& scales, const MaybeTensor& zeros,
           const MaybeTensor& bias, int64_t n, const MaybeTensor& given,
           const MaybeTensor& signs) {
    const Scheme scheme = given ? read(*given) : usual_;
    const Wide wide(scheme[3], scheme[4], signs);
    if (!count_ || scheme != last_ || !calls_[count_ - 1]->rotates_as(wide))
      calls_[count_++].emplace(Layout::blocked, x_, scheme[0], scheme[1], scheme[2], wide);
    calls_[count_ - 1]->add_weight(codes, scales, zeros, bias, n);
    last_ = scheme, width_ += n;
  }

  void add_optional(int index, const MaybeTensor& codes, const MaybeTensor& scales,
                    const MaybeTensor& zeros, const MaybeTensor& bias, int64_t n,
                    const MaybeTensor& given, const MaybeTensor& signs) {
    if (codes && scales) add(*codes, *scales, zeros, bias, n, given, signs);
    else if (codes || scales || zeros || bias || n || given || signs)
      fail(index == 1 ? "a second weight needs both codes1 and scales1"
                      : "a third weight needs both codes2 and scales2");
  }

  Tensor run() {
    Tensor y = new_like(x_, width_);
    for (int64_t i = 0, column = 0; i < count_; column += calls_[i++]->width())
      calls_[i]->run(y, column);
    return y;
  }

 private:
  [[noreturn]] void fail(const std::string& cause) const {
    const char* name = numbers_ == 3 ? "blocked" : "wide";
    throw std::runtime_error(std::string("qsubclass::merged_") + name + "_linear: " + cause);
  }

  Scheme read(const Tensor& given) const {
    if (!given.is_cpu() || given.scalar_type() != ScalarType::Long || given.dim() != 1 ||
        given.size(0) != numbers_)
      fail("a scheme must be " + std::to_string(numbers_) + " int64 values on the CPU");
    const auto* values = static_cast<const int64_t*>(given.const_data_ptr());
    Scheme scheme = {};
    for (int64_t i = 0, stride = given.stride(0); i < numbers_; ++i) scheme[i] = values[i * stride];
    return scheme;
  }

  const Tensor& x_;
  const Scheme usual_;
  const int64_t numbers_;  // in a scheme that comes as a tensor
  std::optional<Call> calls_[kMaxWeights];
  int count_ = 0;
  int64_t width_ = 0;
  Scheme last_ = {};
};

Tensor merged_blocked_linear(const Tensor& x, const Tensor& codes0, const Tensor& scales0,
                             const MaybeTensor& zeros0, const MaybeTensor& bias0, int64_t n0,
                             const MaybeTensor& codes1, const MaybeTensor& scales1,
                             const MaybeTensor& zeros1, const MaybeTensor& bias1, int64_t n1,
                             const MaybeTensor& codes2, const MaybeTensor& scales2,
                             const MaybeTensor& zeros2, const MaybeTensor& bias2, int64_t n2,
                             int64_t bits, int64_t group_size, bool int8_inputs,
                             const MaybeTensor& scheme0, const MaybeTensor& scheme1,
                             const MaybeTensor& scheme2) {
  Merged merged(x, {bits, group_size, int8_inputs}, 3);
  merged.add(codes0, scales0, zeros0, bias0, n0, scheme0, std::nullopt);
  merged.add_optional(1, codes1, scales1, zeros1, bias1, n1, scheme1, std::nullopt);
  merged.add_optional(2, codes2, scales2, zeros2, bias2, n2, scheme2, std::nullopt);
  return merged.run();
}

Tensor merged_wide_linear(const Tensor& x, const Tensor& codes0, const Tensor& scales0,
                          const MaybeTensor& zeros0, const MaybeTensor& bias0, int64_t n0,
                          const MaybeTensor& codes1, const MaybeTensor& scales1,
                          const MaybeTensor& zeros1, const MaybeTensor& bias1, int64_t n1,
                          const MaybeTensor& codes2, const MaybeTensor& scales2,
                          const MaybeTensor& zeros2, const MaybeTensor& bias2, int64_t n2,
                          int64_t bits, int64_t group_size, bool int8_inputs, int64_t type,
                          int64_t rotation, const MaybeTensor& scheme0, const MaybeTensor& scheme1,
                          const MaybeTensor& scheme2, const MaybeTensor& signs0,
                          const MaybeTensor& signs1, const MaybeTensor& signs2) {
  Merged merged(x, {bits, group_size, int8_inputs, type, rotation}, 5);
  merged.add(codes0, scales0, zeros0, bias0, n0, scheme0, signs0);
  merged.add_optional(1, codes1, scales1, zeros1, bias1, n1, scheme1, signs1);
  merged.add_optional(2, codes2, scales2, zeros2, bias2, n2, scheme2, signs2);
  return merged.run();
}

Tensor checked_dense_linear(const Tensor& x, const Tensor& weight, const MaybeTensor& bias) {
  const auto require = [&](bool valid, const char* rule) {
    if (!valid)
      throw std::runtime_error(std::string("qsubclass::dense_linear: ") + rule + "; got x " +
                               show(x.sizes()) + ", weight " + show(weight.sizes()) +
                               (bias ? ", bias " + show(bias->sizes()) : ""));
  };
  const auto fits = [&](const Tensor& t) { return t.is_cpu() && dtype_of(t) == dtype_of(x); };
  require(dtype_of(x) && fits(x) && fits(weight) && (!bias || fits(*bias)),
          "all tensors must be on the CPU and share one dtype: Float, BFloat16 or Half");
  require(weight.dim() == 2 && x.dim() > 0 && x.size(x.dim() - 1) == weight.size(1) &&
              weight.size(1) > 0 &&
              (!bias || (bias->dim() == 1 && bias->size(0) == weight.size(0))),
          "x must be [..., K] with K > 0, the weight [N, K] and the bias [N]");
  require(weight.is_contiguous(), "the weight must be contiguous");
  std::vector<Tensor> copies;
  const auto data = [&](const Tensor& t) {
    const Tensor& whole = t.is_contiguous() ? t : copies.emplace_back(torch::stable::contiguous(t));
    const void* pointer = whole.const_data_ptr();
    require(pointer || !t.numel(), "every tensor must have storage");
    return pointer;
  };
  const int64_t n = weight.size(0), k = weight.size(1);
  Tensor y = new_like(x, n);
  const Team::Span span = {data(weight), n * k * size_of(*dtype_of(x))};
  if (Team::current) Team::current->will_read(&span, 1);
  dense_linear({data(x), data(weight), bias ? data(*bias) : nullptr, y.mutable_data_ptr(),
                *dtype_of(x), x.numel() / k, n, k},
               torch_threads());
  return y;
}

Tensor checked_decode_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                                const MaybeTensor& mask, double scale) {
  const auto require = [&](bool valid, const char* rule) {
    if (!valid)
      throw std::runtime_error(std::string("qsubclass::decode_attention: ") + rule + "; got q " +
                               show(q.sizes()) + ", k " + show(k.sizes()) + ", v " +
                               show(v.sizes()) + (mask ? ", mask " + show(mask->sizes()) : ""));
  };
  std::vector<Tensor> copies;
  const auto strided = [&](const Tensor& given) {
    require(given.is_cpu() && given.dim() == 4, "every tensor must have 4 axes and be on the CPU");
    const bool boolean = mask && &given == &*mask && given.scalar_type() == ScalarType::Bool;
    const bool scaled = (&given == &k || &given == &v) &&
                        given.scalar_type() == ScalarType::Char && given.size(3) > kScaleBytes;
    require(boolean || scaled || dtype_of(given),
            "q, k and v must be Float, BFloat16 or Half, and the mask one of these or Bool");
    const Tensor& tensor =
        given.stride(3) == 1 ? given : copies.emplace_back(torch::stable::contiguous(given));
    Strided array = {tensor.const_data_ptr(), {}, dtype_of(given).value_or(Dtype{}), boolean,
                     scaled};
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    for (int i = 0; i < 3; ++i) array.strides[i] = sizes[i] == 1 ? 0 : strides[i];
    return array;
  };
  Attention a = {};
  a.query = strided(q), a.key = strided(k), a.value = strided(v);
  a.batch = q.size(0), a.heads = q.size(1), a.queries = q.size(2), a.head_size = q.size(3);
  a.key_heads = k.size(1), a.positions = k.size(2);
  a.value_size = v.size(3) - a.value.scaled * kScaleBytes;
  require(k.size(0) == a.batch && k.size(3) == a.head_size + a.key.scaled * kScaleBytes &&
              !a.query.scaled && a.key_heads > 0 &&
              a.heads % a.key_heads == 0 && v.size(0) == a.batch && v.size(1) == a.key_heads &&
              v.size(2) == a.positions,
          "q must be [B, H, T, D], k [B, a divisor of H, S, D], and v like k but for D");
  if (mask) {
    a.mask = strided(*mask);
    const auto sizes = mask->sizes();
    require((sizes[0] == 1 || sizes[0] == a.batch) && (sizes[1] == 1 || sizes[1] == a.heads) &&
                (sizes[2] == 1 || sizes[2] == a.queries) && sizes[3] == a.positions,
            "mask must be [B or 1, H or 1, T or 1, S]");
  }
  const Tensor output = new_like(q, a.value_size);
  a.output = output.mutable_data_ptr(), a.scale = scale;
  decode_attention(a, torch_threads());
  return output;
}

}  // namespace

extern "C" __attribute__((visibility("default"))) void qsubclass_lead_team(void (*step)()) {
  static thread_local const auto team = std::make_unique<Team>();
  if (Team::current) step();
  else team->lead(torch_threads(), step);
}

QS_DIRECT(merged_blocked_linear, merged_blocked_linear);
QS_DIRECT(merged_wide_linear, merged_wide_linear);
QS_DIRECT(decode_attention, checked_decode_attention);

STABLE_TORCH_LIBRARY_IMPL(qsubclass, CPU, library) {
  library.impl("blocked_linear", TORCH_BOX(&layout_linear<Layout::blocked>));
  library.impl("plain_linear", TORCH_BOX(&layout_linear<Layout::plain>));
  library.impl("tiled_linear", TORCH_BOX(&layout_linear<Layout::tiled>));
  library.impl("marlin_linear", TORCH_BOX(&layout_linear<Layout::marlin>));
  library.impl("int8_linear", TORCH_BOX(&layout_linear<Layout::int8>));
  library.impl("merged_blocked_linear", TORCH_BOX(&merged_blocked_linear));
  library.impl("grouped_linear", TORCH_BOX(&grouped_linear));
  library.impl("blocked_embedding", TORCH_BOX(&layout_embedding<Layout::blocked>));
  library.impl("int8_embedding", TORCH_BOX(&layout_embedding<Layout::int8>));
  library.impl("dense_linear", TORCH_BOX(&checked_dense_linear));
  library.impl("decode_attention", TORCH_BOX(&checked_decode_attention));
  library.impl("wide_linear", TORCH_BOX(&wide_linear));
  library.impl("merged_wide_linear", TORCH_BOX(&merged_wide_linear));
  library.impl("wide_grouped_linear", TORCH_BOX(&wide_grouped_linear));
  library.impl("wide_embedding", TORCH_BOX(&wide_embedding));
  library.impl("gemm", TORCH_BOX(&checked_gemm));
  library.impl("round_columns", TORCH_BOX(&checked_round_columns));
}

}  // namespace qsubclass
