// `grouped_linear`: each expert's rows through its layout's own op, whoever has registered that.
#pragma once

#include "binding.h"

namespace qsubclass {

template <class... Arguments>
Tensor call_op(const std::string& name, const Arguments&... arguments) {
  StableIValue stack[] = {torch::stable::detail::from(arguments)...};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(name.c_str(), "", stack, TORCH_ABI_VERSION));
  return torch::stable::detail::to<Tensor>(stack[0]);
}

// product(rows, its) gives one expert's result, where its(stack) picks that expert's tensor.
template <class Product>
Tensor each_expert(const Tensor& x, const Tensor& ends, const Tensor& codes, int64_t n,
                   const Product& product) {
  using namespace torch::stable;
  if (x.dim() != 2 || ends.dim() != 1 || codes.dim() == 0 || n < 0)
    throw std::runtime_error("qsubclass::grouped_linear: x must be [T, K] and ends [E], not " +
                             show(x.sizes()) + " and " + show(ends.sizes()));
  torch_threads();
  const Tensor wide = contiguous(to(ends, ScalarType::Long));
  const auto* first = static_cast<const int64_t*>(wide.const_data_ptr());
  const std::vector<int64_t> bounds(first, first + wide.numel());
  const int64_t experts = codes.size(0), rows = x.size(0);
  if (int64_t(bounds.size()) != experts || !std::is_sorted(bounds.begin(), bounds.end()) ||
      (experts && (bounds.front() < 0 || bounds.back() > rows)))
    throw std::invalid_argument(  // Python sees a ValueError
        std::to_string(experts) + " experts on " + std::to_string(rows) +
        " rows need as many rising offsets within those rows, not " + show(bounds));

  Tensor y = new_zeros(x, {rows, n}), inputs = x;
  for (int64_t expert = 0, begin = 0; expert < experts; begin = bounds[expert++]) {
    const int64_t count = bounds[expert] - begin;
    if (!count) continue;
    const auto its = [&](const MaybeTensor& stack) {
      return stack ? MaybeTensor(select(*stack, 0, expert)) : std::nullopt;
    };
    Tensor some = narrow(inputs, 0, begin, count), target = narrow(y, 0, begin, count);
    copy_(target, product(some, its));
  }
  return y;
}

inline Tensor grouped_linear(const Tensor& x, const Tensor& ends, std::string layout,
                             const Tensor& codes, const Tensor& scales, const MaybeTensor& zeros,
                             const MaybeTensor& order, const MaybeTensor& input_grid, int64_t n,
                             int64_t bits, int64_t group_size, bool int8_inputs) {
  return each_expert(x, ends, codes, n, [&](Tensor rows, const auto& its) {
    if (order) rows = call_op("aten::index_select", rows, int64_t(1), *its(order));
    return call_op("qsubclass::" + layout + "_linear", rows, *its(codes), *its(scales), its(zeros),
                   MaybeTensor(), its(input_grid), n, bits, group_size, int8_inputs);
  });
}

}  // namespace qsubclass
