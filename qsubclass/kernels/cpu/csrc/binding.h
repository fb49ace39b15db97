// What the torch side of every op needs.
#pragma once

#define TORCH_TARGET_VERSION 0x020b000000000000  // 2.11

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <array>
#include <initializer_list>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels.h"
#include "processor.h"
#include "team.h"

namespace qsubclass {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;
using Shape = std::initializer_list<int64_t>;

constexpr const char* kLayoutNames[] = {"blocked", "plain", "tiled", "marlin", "int8"};

template <class Sizes>
std::string show(const Sizes& sizes) {
  std::string text;
  for (int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

inline std::string show(ScalarType type) { return torch::headeronly::toString(type); }

inline std::optional<Dtype> dtype_of(ScalarType type) {
  if (type == ScalarType::Float) return Dtype::float32;
  if (type == ScalarType::BFloat16) return Dtype::bfloat16;
  if (type == ScalarType::Half) return Dtype::float16;
  return std::nullopt;
}

inline std::optional<Dtype> dtype_of(const Tensor& t) { return dtype_of(t.scalar_type()); }

// A contiguous CPU tensor of a type that `dtype_of` knows.
inline Tensor new_tensor(const std::vector<int64_t>& sizes, ScalarType type) {
  const int64_t axes = sizes.size();
  std::vector<int64_t> strides(axes, 1);
  for (int64_t i = axes - 1; i > 0; --i)
    strides[i - 1] = strides[i] * std::max<int64_t>(sizes[i], 1);
  const int32_t dtype = type == ScalarType::Float  ? aoti_torch_dtype_float32()
                        : type == ScalarType::Half ? aoti_torch_dtype_float16()
                                                   : aoti_torch_dtype_bfloat16();
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(axes, sizes.data(), strides.data(), dtype,
                                                  aoti_torch_device_type_cpu(), 0, &handle));
  return Tensor(handle);
}

// A contiguous tensor like `model`, but for the size of its last axis.
inline Tensor new_like(const Tensor& model, int64_t last_size) {
  const auto leading = model.sizes();
  std::vector<int64_t> sizes(leading.begin(), leading.end());
  sizes.back() = last_size;
  return new_tensor(sizes, model.scalar_type());
}

// Every call of the arithmetic takes these threads, so this is also where a processor is checked.
inline ThreadPool torch_threads() {
  static const std::string missing = missing_features(QS_FEATURES);
  if (!missing.empty())
    throw std::runtime_error("qsubclass: these kernels need instructions that this processor lacks (" +
                             missing + "); build them with kernel_library(\"portable\")");
  if (Team::current) return Team::current->pool();
  const auto run = [](int64_t count, ThreadPool::Body body, void* context) {
    TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, 1, body, context));
  };
  return {int(torch::stable::get_num_threads()), run};
}

}  // namespace qsubclass
