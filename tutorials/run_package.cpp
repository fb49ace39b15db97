// Runs an AOTInductor package of a quantized model:  run_package KERNEL_LIBRARY PACKAGE
// It reads a batch size, a length and then each input's integers, and prints the first output.
#include <ATen/ops/from_blob.h>
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>
#include <iterator>
#include <vector>

int main(int argc, char** argv) try {
  if (argc != 3) throw std::runtime_error("usage: run_package KERNEL_LIBRARY PACKAGE");
  // Loading the library defines the quantized ops. It must come before the package.
  if (!dlopen(argv[1], RTLD_NOW | RTLD_GLOBAL)) throw std::runtime_error(dlerror());
  torch::inductor::AOTIModelPackageLoader model(argv[2]);

  int64_t batch = 0, length = 0;
  std::cin >> batch >> length;
  std::vector<int64_t> numbers(std::istream_iterator<int64_t>(std::cin), {});
  const at::Tensor all = at::from_blob(numbers.data(), {int64_t(numbers.size())}, at::kLong);
  std::vector<at::Tensor> inputs;
  for (const at::Tensor& input : all.view({-1, batch, length}).unbind())
    inputs.push_back(input.clone());

  const at::Tensor scores = model.run(inputs)[0].to(at::kFloat).contiguous();
  std::cout.precision(9);
  for (int64_t i = 0; i < scores.numel(); ++i) std::cout << scores.data_ptr<float>()[i] << "\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
