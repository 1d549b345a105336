// Supplies the contract suite with a back end on emulated AMX.

#include "kernels/cpu/targets.h"
#include "tests/kernels/amx/emulated_amx.h"
#include "tests/kernels/backend_fixture.h"

namespace kvrelay {

std::vector<std::string> BackendNames() { return {"emulated_amx" + std::string(kRoundingSuffix)}; }

std::unique_ptr<Backend> CreateNamedBackend(const std::string& /*name*/, int num_threads,
                                            std::string& absence) {
  static const std::optional<KernelTable> kernels = EmulatedAmxKernels();
  if (!kernels) {
    absence = "this processor lacks AVX-512 BF16";
    return nullptr;
  }
  const KernelTable* const candidates[] = {&*kernels};
  CpuBackendResult result =
      CreateCpuBackendFrom(candidates, {.num_threads = num_threads, .activations = DType::kBF16});
  for (const std::string& problem : result.problems) ADD_FAILURE() << problem;
  return std::move(result.backend);
}

namespace {

using AmxTest = BackendTest;

TEST_P(AmxTest, AQuantizedProductHasTheBitsOfAvx2) {
  constexpr int kRows = 53, kOutputs = 83, kInputs = 100;
  const std::vector<float> weights = Noise(kOutputs * kInputs);
  const HostMatrix parts[] = {{weights.data(), DType::kF32, kOutputs, kInputs}};
  Grid x(kRows, kInputs, Noise(kRows * kInputs));
  for (const WeightFormat format : {WeightFormat::kInt8, WeightFormat::kInt4}) {
    const auto multiply = [&](Backend& backend) {
      Grid out(kRows, kOutputs);
      backend.Run(MatMulOp{x.rows(),
                           QuantizeOn(backend, parts, format).get(),
                           {},
                           WriteMode::kOverwrite,
                           out.rows()});
      return out.Values();
    };
    EXPECT_TRUE(
        SameBits(multiply(*backend_), multiply(*CreateCpuBackend({.target = "avx2"}).backend)));
  }
}

KVRELAY_FOR_EACH_BACKEND(AmxTest);

}  // namespace
}  // namespace kvrelay
