// kvrelay-gpu-check: the contract suite on GPU 0, and then its rates.
#include <gtest/gtest.h>

#include <iostream>
#include <string_view>

#include "bench/gpu_rates.h"
#include "bench/random_model.h"
#include "kernels/cuda/cuda_backend.h"

namespace kvrelay {
namespace {

constexpr char kUsage[] =
    "Usage: kvrelay-gpu-check [--tiny] [--gtest_filter=PATTERN]\n"
    "Runs the kernels' tests on GPU 0, then measures an 8B shape with random weights.\n"
    "CUDA_VISIBLE_DEVICES picks the GPUs, and --tiny a shape that only shows that all of it "
    "runs.\n";

int Main(int argc, char** argv) {
  if (argc > 1 && std::string_view(argv[1]) == "--help") return std::cout << kUsage, 0;
  GTEST_FLAG_SET(filter, "*/cuda");
  GTEST_FLAG_SET(brief, true);
  testing::InitGoogleTest(&argc, argv);
  const bool is_tiny = argc == 2 && std::string_view(argv[1]) == "--tiny";
  if (argc > 1 && !is_tiny) return std::cerr << kUsage, 2;

  const CudaSurvey survey = SurveyCuda();
  std::cout << "CUDA: " << survey.runtime.text << "\ndriver: " << survey.driver.text
            << "\ncuBLAS: " << survey.cublas.text << "\nNCCL: " << survey.nccl.text
            << "\nGPU 0: " << survey.devices.front().text << std::endl;
  if (!survey.devices.front().is_usable) return 1;
  const bool has_passed = RUN_ALL_TESTS() == 0;
  const absl::Status status = PrintGpuRates(is_tiny ? TinyShape() : LargeShape());
  if (!status.ok()) std::cerr << "kvrelay-gpu-check: " << status.message() << '\n';
  return has_passed && status.ok() ? 0 : 1;
}

}  // namespace
}  // namespace kvrelay

int main(int argc, char** argv) {
  try {
    return kvrelay::Main(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "kvrelay-gpu-check: " << error.what() << '\n';
    return 1;
  }
}
