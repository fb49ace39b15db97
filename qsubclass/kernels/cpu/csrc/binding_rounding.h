// The torch side of the solver's ops. All that rounding.cpp and gemm.cpp assume is checked here.
#pragma once

#include "binding.h"

namespace qsubclass {

// Returns [2 B + 1, N]: the levels, the errors, and the number of each row's grid.
inline Tensor checked_round_columns(const Tensor& values, const Tensor& anchors,
                                    const MaybeTensor& feedback, const Tensor& costs,
                                    const Tensor& scales, const Tensor& shifts,
                                    const MaybeTensor& nearest, double low, double high) {
  const auto require = [](bool valid, const char* rule) {
    if (!valid) throw std::runtime_error(std::string("qsubclass::round_columns: ") + rule);
  };
  const char* shapes =
      "values and anchors must be [B, N], feedback [B, B], costs [B], the grids [C, N] with C > 0, "
      "and nearest [65536]";
  const auto floats = [&](const Tensor& tensor, Shape shape) {
    const auto sizes = tensor.sizes();
    require(tensor.is_cpu() && tensor.is_contiguous() && tensor.scalar_type() == ScalarType::Float &&
                (tensor.const_data_ptr() || !tensor.numel()),
            "every tensor must be contiguous, on the CPU and Float");
    require(std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end()), shapes);
    return static_cast<const float*>(tensor.const_data_ptr());
  };
  require(values.dim() == 2 && scales.dim() == 2 && scales.size(0) > 0, shapes);
  Rounding p = {};
  const int64_t count = p.count = values.size(0), n = p.n = values.size(1);
  p.grids = scales.size(0), p.low = low, p.high = high;
  p.values = floats(values, {count, n}), p.anchors = floats(anchors, {count, n});
  p.scales = floats(scales, {p.grids, n}), p.shifts = floats(shifts, {p.grids, n});
  p.costs = floats(costs, {count});
  if (feedback) p.feedback = floats(*feedback, {count, count});
  if (nearest) p.nearest = floats(*nearest, {1 << 16});
  Tensor results = new_tensor({2 * count + 1, n}, ScalarType::Float);
  p.levels = static_cast<float*>(results.mutable_data_ptr());
  p.errors = p.levels + count * n, p.chosen = p.errors + count * n;
  if (n) round_columns(p, torch_threads());
  return results;
}

inline void checked_gemm(const Tensor& total, const Tensor& a, const Tensor& b, double alpha,
                         bool overwrite, bool rough) {
  bool valid = total.scalar_type() == ScalarType::Float;
  for (const Tensor* t : {&total, &a, &b})
    valid &= t->is_cpu() && dtype_of(*t) && t->dim() == 2 && t->numel() > 0 && t->const_data_ptr();
  if (!valid || a.size(1) != b.size(0) || total.size(0) != a.size(0) || total.size(1) != b.size(1) ||
      (total.stride(1) != 1 && total.size(1) > 1))
    throw std::runtime_error(
        "qsubclass::gemm: total [M, N] must be Float with contiguous rows, and a [M, K] and "
        "b [K, N] Float, BFloat16 or Half, all on the CPU and not empty");
  const auto matrix = [](const Tensor& t) {
    return Matrix{t.const_data_ptr(), *dtype_of(t), {t.stride(0), t.stride(1)}};
  };
  gemm({matrix(a), matrix(b), static_cast<float*>(total.mutable_data_ptr()), total.stride(0),
        a.size(0), b.size(1), a.size(1), float(alpha), overwrite, rough},
       torch_threads());
}

}  // namespace qsubclass
