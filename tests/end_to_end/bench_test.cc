// The arithmetic of the programs that measure speed. No test here depends on a speed.
#include <gtest/gtest.h>

#include "common/base/json.h"
#include "tests/support/child.h"

namespace kvrelay::test {
namespace {

// What one run of a program on the bundled model prints.
class Figures {
 public:
  Figures(const std::string& program, std::vector<std::string> arguments) {
    arguments.insert(arguments.end(), {"--repeat", "1", "--json"});
    const Outcome outcome = Child(ProgramPath(program), std::move(arguments), "",
                                  {"KVRELAY_MODEL=" + SourcePath("models/tiny").string(),
                                   "KVRELAY_LISTEN=127.0.0.1:0", "KVRELAY_THREADS=1"})
                                .Wait();
    EXPECT_EQ(outcome.exit_code, 0) << outcome.err;
    json_ = Json::parse(outcome.out);
  }

  // Throws if the figure is missing.
  double operator[](const char* name) const { return json_.at(name).get<double>(); }

 private:
  Json json_;
};

TEST(BenchTest, ReportsRatesAndTheirSharesOfTheCeilings) {
  const Figures run("kvrelay-bench", {"--prompt", "40", "--generate", "8", "--batch", "3"});
  // 3 layers of 147,456 weights and a head of 131,072; 45 slots in 3 layers for 128 query columns.
  const double flops = 2 * (3 * 147'456 + 131'072) + 4 * 45 * 3 * 128;
  EXPECT_DOUBLE_EQ(run["decode_share_of_fma"],
                   run["decode_tokens_per_s"] * flops / run["fma_peak_flops"]);
  EXPECT_GT(run["decode_tokens_per_s"], 0);
  EXPECT_GT(run["prefill_tokens_per_s"], 0);
}

TEST(BenchTest, CountsTheKvOfAForkedPromptOnce) {
  const auto step_bytes = [](int batch) {
    const Figures run("kvrelay-bench", {"--prompt", "40", "--generate", "8", "--batch",
                                        std::to_string(batch), "--forks"});
    return run["decode_share_of_bandwidth"] * run["read_bytes_per_s"] / run["decode_tokens_per_s"] *
           batch;
  };
  // Halfway, each of two more forks has 5 slots of its own in 3 layers, at 256 bytes each.
  EXPECT_NEAR(step_bytes(3) - step_bytes(1), 2 * 5 * 3 * 256, 0.01);
}

TEST(BenchTest, TheTransferBenchReportsItsRatios) {
  const Figures run("kvrelay-transfer-bench", {"--prompt", "200", "--mebibytes", "1", "--kv-dtype",
                                               "f32", "--wire-dtype", "f16"});
  EXPECT_DOUBLE_EQ(run["pages_share_of_tcp"], run["pages_bytes_per_s"] / run["tcp_bytes_per_s"]);
  EXPECT_DOUBLE_EQ(run["pair_over_alone"],
                   run["pair_first_token_ms"] / run["alone_first_token_ms"]);
  // In the time of the compute, the link carries 199 tokens of 768 bytes.
  EXPECT_NEAR(run["link_bytes_per_s"] * run["alone_first_token_ms"] / 1e3, 199 * 768, 1);
}

}  // namespace
}  // namespace kvrelay::test
