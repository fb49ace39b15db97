// The torch side of the products that share an input.
#pragma once

#include "binding_linear.h"

namespace qsubclass {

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

inline Tensor merged_blocked_linear(const Tensor& x, const Tensor& codes0, const Tensor& scales0,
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

inline Tensor merged_wide_linear(const Tensor& x, const Tensor& codes0, const Tensor& scales0,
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

}  // namespace qsubclass
