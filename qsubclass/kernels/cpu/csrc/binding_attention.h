// The torch side of attention.cpp.
#pragma once

#include "binding.h"

namespace qsubclass {

inline Tensor checked_decode_attention(const Tensor& q, const Tensor& k, const Tensor& v,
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

}  // namespace qsubclass
