// The number types by name, and the checks that products and lookups share.
#pragma once

#include <cmath>

#include "binding.h"

namespace qsubclass {

// Python numbers these from 1. kernels/cpu/type_table.py writes the file as the kernels are built.
inline const NumberType kNumberTypes[] = {
#include "number_types.inc"
};

// What a wide op knows beyond the blocked layout's own.
struct Wide {
  const NumberType* type = nullptr;
  int64_t rotation = 0;
  const Tensor* signs = nullptr;

  Wide() = default;
  Wide(int64_t number, int64_t rotation, const MaybeTensor& given)
      : rotation(rotation), signs(given ? &*given : nullptr) {
    if (number < 0 || number > int64_t(std::size(kNumberTypes))) fail("no such number type");
    if (number) type = kNumberTypes + number - 1;
  }
  Wide(const std::string& name, int64_t rotation, const MaybeTensor& given)
      : Wide(0, rotation, given) {
    for (const NumberType& one : kNumberTypes)
      if (name == one.name) type = &one;
    if (!type && !name.empty()) fail("unknown number type '" + name + "': upgrade qsubclass");
  }

  void check_grid(int64_t bits, int64_t group_size, bool has_zeros) const {
    const bool fits =
        type->group_size ? group_size == type->group_size : group_size > 0 && group_size % 32 == 0;
    if (bits != type->bits || !fits || has_zeros)
      fail(std::string(type->name) + " has other bits or groups, and takes no zeros");
  }

  Rotation checked_rotation(int64_t k) const {
    if (!rotation && !signs) return {};
    const Tensor* t = signs;
    if (rotation < 1 || rotation > 1 << 20 || rotation & (rotation - 1) || !t || !t->is_cpu() ||
        t->scalar_type() != ScalarType::Char || t->dim() != 1 || t->size(0) != k ||
        !t->is_contiguous() || !t->const_data_ptr())
      fail("a rotation needs a power of two, and signs of int8 [K] on the CPU");
    return {rotation, static_cast<const int8_t*>(t->const_data_ptr())};
  }

  [[noreturn]] static void fail(const std::string& cause) {
    throw std::runtime_error("qsubclass: " + cause);
  }
};

}  // namespace qsubclass
