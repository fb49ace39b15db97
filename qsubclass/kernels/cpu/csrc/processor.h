// What the running processor can do. A library may be loaded far from where it was built.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace qsubclass {

// Features are named as by torch.cpu.get_capabilities().
inline bool processor_has(const std::string& feature) {
#if defined(__x86_64__)
  enum { eax, ebx, ecx, edx };
  constexpr uint32_t kYmm = 0x06, kZmm = 0xe6;  // the registers that the system must keep
  static constexpr struct {
    const char* name;
    uint32_t leaf, subleaf, word, bit, state;
  } kFeatures[] = {
      {"fma3", 1, 0, ecx, 12, kYmm},        {"f16c", 1, 0, ecx, 29, kYmm},
      {"avx2", 7, 0, ebx, 5, kYmm},         {"avx_vnni", 7, 1, eax, 4, kYmm},
      {"avx512_f", 7, 0, ebx, 16, kZmm},    {"avx512_dq", 7, 0, ebx, 17, kZmm},
      {"avx512_bw", 7, 0, ebx, 30, kZmm},   {"avx512_vl", 7, 0, ebx, 31, kZmm},
      {"avx512_vnni", 7, 0, ecx, 11, kZmm}, {"avx512_bf16", 7, 1, eax, 5, kZmm},
  };
  const auto is_set = [](uint32_t leaf, uint32_t subleaf, uint32_t word, uint32_t bit) {
    uint32_t r[4];
    return __get_cpuid_count(leaf, subleaf, r, r + 1, r + 2, r + 3) && r[word] >> bit & 1;
  };
  if (!is_set(1, 0, ecx, 27)) return false;  // without which xgetbv is no instruction
  uint32_t kept, upper;
  asm volatile("xgetbv" : "=a"(kept), "=d"(upper) : "c"(0));
  for (const auto& f : kFeatures)
    if (feature == f.name)
      return (kept & f.state) == f.state && is_set(f.leaf, f.subleaf, f.word, f.bit);
  return false;
#elif defined(__aarch64__) && defined(__linux__)
  return feature == "dot" && getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return feature == "dot";  // as every Apple chip has
#endif
}

// Those of the features, separated by spaces, that the processor lacks.
inline std::string missing_features(const std::string& features) {
  std::string missing;
  for (size_t begin = 0, end; begin < features.size(); begin = end + 1) {
    end = std::min(features.find(' ', begin), features.size());
    const std::string feature = features.substr(begin, end - begin);
    if (!processor_has(feature)) missing += (missing.empty() ? "" : ", ") + feature;
  }
  return missing;
}

}  // namespace qsubclass
