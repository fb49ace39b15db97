// Many bfloat16 rows, on a processor that multiplies them: the weight is expanded a strip at a
// time, in cache, and torch's own product takes it from there to AVX-512 or AMX through oneDNN.
#pragma once

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

#include <cstdlib>
#include <cstring>

#include "binding.h"

namespace qsubclass {

// Without oneDNN, torch's product is a hundred times slower than ours. Its stable ABI cannot say
// whether the user has turned that off, so these are weak: a release without them still loads.
#if defined(__linux__)
__attribute__((weak, visibility("default"))) void* torch_context() asm("_ZN2at13globalContextEv");
__attribute__((weak, visibility("default"))) bool wants_onednn(void* context) asm(
    "_ZNK2at7Context17userEnabledMkldnnEv");
inline bool onednn_is_on() { return torch_context && wants_onednn && wants_onednn(torch_context()); }
#else
inline bool onednn_is_on() { return false; }
#endif

// oneDNN has the last word, since ONEDNN_MAX_CPU_ISA can forbid what the processor offers.
inline bool onednn_takes_bfloat16() {
  StableIValue answer[1];
  return !torch_call_dispatcher("mkldnn::_is_mkldnn_bf16_supported", "", answer,
                                TORCH_ABI_VERSION) &&
         torch::stable::detail::to<bool>(answer[0]);
}

inline bool suits_bfloat16(const Problem& p) {
  constexpr int64_t kLeastRows = 48;  // fewer do not repay the expansion
  if (p.dtype != Dtype::bfloat16 || p.int8_inputs || p.m < kLeastRows) return false;
  if (p.rotation.block) return false;
  if (Team::current || !onednn_is_on()) return false;  // torch cannot use a team's threads
  static const bool offered = onednn_takes_bfloat16() && processor_has("avx512_bf16");  // AMX too
  if (const char* choice = std::getenv("QSUBCLASS_CPU_BFLOAT16")) return choice[0] == '1';
  return offered;
}

inline void multiply_in_bfloat16(const Problem& p, const ThreadPool& pool) {
  constexpr int64_t kValuesPerThread = 1 << 19, kMostValues = 1 << 23, kLeastColumns = 256;
  const auto view = [](const void* data, int64_t rows, int64_t columns) {
    const int64_t sizes[] = {rows, columns}, strides[] = {columns, 1};
    AtenTensorHandle handle;
    TORCH_ERROR_CODE_CHECK(aoti_torch_create_tensor_from_blob(
        const_cast<void*>(data), 2, sizes, strides, 0, aoti_torch_dtype_bfloat16(),
        aoti_torch_device_type_cpu(), 0, &handle));
    return Tensor(handle);
  };
  const Tensor x = view(p.x, p.m, p.k);
  const int64_t values = std::min(kValuesPerThread * pool.threads, kMostValues);
  auto* y = static_cast<uint16_t*>(p.y);
  for (const Weight* weight = p.weights; weight < p.weights + p.weight_count; y += weight++->n) {
    if (!weight->n) continue;
    const int64_t strips = ceil_div(weight->n, std::max(kLeastColumns, values / p.k));
    const int64_t width = round_up(ceil_div(weight->n, strips), 64);
    const Tensor room = new_tensor({p.k + p.m, width}, ScalarType::BFloat16);
    auto* strip = static_cast<uint16_t*>(room.mutable_data_ptr());
    for (int64_t first = 0; first < weight->n; first += width) {
      const int64_t count = std::min(width, weight->n - first);
      expand(p, *weight, first, count, strip, pool);
      uint16_t* products = count == p.y_stride ? y : strip + p.k * width;
      const Tensor out = view(products, p.m, count), columns = view(strip, p.k, count);
      if (const auto* bias = static_cast<const uint16_t*>(weight->bias)) {
        TORCH_ERROR_CODE_CHECK(aoti_torch_cpu_addmm_out(
            out.get(), view(bias + first, 1, count).get(), x.get(), columns.get(), 1, 1));
      } else {
        TORCH_ERROR_CODE_CHECK(aoti_torch_cpu_mm_out(out.get(), x.get(), columns.get()));
      }
      for (int64_t m = 0; products != y && m < p.m; ++m)
        std::memcpy(y + m * p.y_stride + first, products + m * count, 2 * count);
    }
  }
}

}  // namespace qsubclass
