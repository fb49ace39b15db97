// The torch side of dense.cpp.
#pragma once

#include "binding.h"

namespace qsubclass {

inline Tensor checked_dense_linear(const Tensor& x, const Tensor& weight, const MaybeTensor& bias) {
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

}  // namespace qsubclass
