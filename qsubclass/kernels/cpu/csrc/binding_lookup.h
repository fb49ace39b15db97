// The torch side of the lookup ops. Everything that lookup.cpp assumes is checked here.
#pragma once

#include "binding_types.h"

namespace qsubclass {

inline Tensor look_up(Layout layout, const Tensor& indices, const Tensor& codes,
                      const Tensor& scales, const MaybeTensor& zeros, int64_t n, int64_t k,
                      int64_t bits, int64_t group_size, ScalarType dtype, const Wide& more) {
  const auto require = [&](bool valid, const char* rule) {
    if (!valid)
      throw std::runtime_error(std::string("qsubclass::") + kLayoutNames[int(layout)] +
                               "_embedding: " + rule + "; got indices of " +
                               show(indices.scalar_type()) + ", codes " + show(codes.sizes()) +
                               ", scales " + show(scales.sizes()) + ", [n, k, bits, group_size] " +
                               show(Shape{n, k, bits, group_size}));
  };
  const bool blocked = layout == Layout::blocked;
  const bool wide = indices.scalar_type() == ScalarType::Long;
  require(indices.is_cpu() && (wide || indices.scalar_type() == ScalarType::Int),
          "indices must be Long or Int, and on the CPU");
  require(dtype_of(dtype) && (more.type || dtype_of(scales)),
          "dtype and scales must be Float, BFloat16 or Half");
  require(n >= 0 && k > 0 && std::max(n, k) <= int64_t(1) << 40, "n and k must be sizes");
  if (more.type) more.check_grid(bits, group_size, zeros.has_value());
  else require(blocked ? is_width(bits) && (group_size == -1 || (group_size > 0 && group_size % 32 == 0))
                  : bits == 8 && group_size == -1,
          "the layout does not hold these bits and this group_size");
  const auto data = [&](const Tensor& tensor, ScalarType type, Shape shape) {
    const auto sizes = tensor.sizes();
    require(tensor.is_cpu() && tensor.is_contiguous() && tensor.scalar_type() == type &&
                std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end()),
            "codes, scales and zeros must be on the CPU, and just as the layout packs them");
    const void* pointer = tensor.const_data_ptr();
    require(pointer || !tensor.numel(), "every tensor must have storage");
    return pointer;
  };

  Lookup p = {};
  p.layout = layout, p.bits = bits, p.k = k, p.dtype = *dtype_of(dtype);
  p.group_size = group_size == -1 ? k : std::min(group_size, k);
  p.table.n = n, p.table.scale_dtype = dtype_of(scales).value_or(Dtype{});
  p.type = more.type, p.rotation = more.checked_rotation(k);
  const auto expect = [&](ScalarType code_type, Shape code_shape, ScalarType zero_type, Shape grid) {
    p.table.codes = data(codes, code_type, code_shape);
    p.table.scales = data(scales, p.type ? ScalarType::Byte : scales.scalar_type(), grid);
    if (zeros) p.table.zeros = data(*zeros, zero_type, grid);
  };
  const int64_t groups = ceil_div(k, p.group_size);
  if (blocked)
    expect(ScalarType::Int, {ceil_div(n, 16), ceil_div(k, 32) * bits, 16}, ScalarType::Byte,
           {ceil_div(n, 16), p.type ? p.type->row_bytes(k, groups) : groups, 16});
  else expect(ScalarType::Char, {n, k}, ScalarType::Char, {n});

  const Tensor flat = indices.is_contiguous() ? indices : torch::stable::contiguous(indices);
  const void* given = flat.const_data_ptr();
  std::vector<int64_t> rows(flat.numel());
  require(given || rows.empty(), "every tensor must have storage");
  for (size_t i = 0; i < rows.size(); ++i) {
    rows[i] = wide ? static_cast<const int64_t*>(given)[i] : static_cast<const int32_t*>(given)[i];
    if (rows[i] < 0 || rows[i] >= n)  // Python sees an IndexError, as from nn.Embedding
      throw std::out_of_range("index out of range: " + std::to_string(rows[i]) +
                              " in an embedding of " + std::to_string(n) + " rows");
  }

  const auto leading = indices.sizes();
  std::vector<int64_t> sizes(leading.begin(), leading.end());
  sizes.push_back(k);
  Tensor y = new_tensor(sizes, dtype);
  p.rows = rows.data(), p.count = rows.size(), p.y = y.mutable_data_ptr();
  lookup(p, torch_threads());
  return y;
}

template <Layout layout>
Tensor layout_embedding(const Tensor& indices, const Tensor& codes, const Tensor& scales,
                        const MaybeTensor& zeros, int64_t n, int64_t k, int64_t bits,
                        int64_t group_size, ScalarType dtype) {
  return look_up(layout, indices, codes, scales, zeros, n, k, bits, group_size, dtype, {});
}

inline Tensor wide_embedding(const Tensor& indices, const Tensor& codes, const Tensor& scales,
                             const MaybeTensor& zeros, const MaybeTensor& signs, int64_t n,
                             int64_t bits, int64_t group_size, std::string type, int64_t rotation,
                             int64_t k, ScalarType dtype) {
  return look_up(Layout::blocked, indices, codes, scales, zeros, n, k, bits, group_size, dtype,
                 {type, rotation, signs});
}

}  // namespace qsubclass
