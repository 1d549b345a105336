// kvrelay-quality: perplexity and KL divergence of each weight format, as one JSON object.
#include <algorithm>
#include <fstream>
#include <iostream>

#include "bench/program.h"
#include "bench/quality.h"
#include "common/base/file.h"
#include "common/base/json.h"
#include "common/base/status.h"
#include "common/runtime/layered_kv_store.h"
#include "common/text/tokenizer.h"
#include "common/worker/devices.h"
#include "common/worker/fetch_model.h"
#include "common/worker/placement.h"

namespace kvrelay {
namespace {

struct QualityOptions {
  WorkerOptions worker;
  std::string text_path;
  std::string reference_path;
  int num_windows = 12;
};

// The model as a worker with some flags would run it.
struct Candidate {
  std::string name;
  PlacedModel placed;
  QualityScore score;
};

std::vector<Flag> QualityFlags(QualityOptions& o) {
  std::vector<Flag> flags =
      SomeWorkerFlags(o.worker, {"model", "device", "threads", "cpu-target", "weight-cache"});
  flags.push_back(TextFlag("text", "FILE", o.text_path, "The text to score"));
  flags.back().is_required = true;
  flags.push_back(IntFlag("windows", o.num_windows, 1, 1 << 16, "Windows of 512 tokens"));
  flags.push_back(TextFlag("save-reference", "FILE", o.reference_path,
                           "Write the f32 model's predictions, for llama-perplexity"));
  return flags;
}

absl::StatusOr<std::vector<Token>> ReadTokens(const QualityOptions& options,
                                              const std::filesystem::path& model_path) {
  KVRELAY_ASSIGN_OR_RETURN(const ModelFiles files, OpenModelFiles(model_path));
  KVRELAY_ASSIGN_OR_RETURN(const std::unique_ptr<Tokenizer> tokenizer, Tokenizer::Load(files));
  KVRELAY_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(options.text_path));
  KVRELAY_ASSIGN_OR_RETURN(std::vector<Token> tokens,
                           tokenizer->Encode(text, /*add_special_tokens=*/true));
  const int num_tokens = options.num_windows * kWindowSize;
  if (std::ssize(tokens) < num_tokens) {
    return InvalidArgument(options.text_path, " has ", tokens.size(), " tokens, and ", num_tokens,
                           " are needed; lower --windows, or give a longer --text");
  }
  tokens.resize(num_tokens);
  return tokens;
}

// The first is the reference.
absl::StatusOr<std::vector<Candidate>> LoadCandidates(const std::filesystem::path& path,
                                                      const WorkerOptions& defaults) {
  struct Setting {
    const char* name;
    WeightFormat weights = WeightFormat::kAsStored;
    std::optional<DType> kv_dtype = std::nullopt;
  };
  KVRELAY_ASSIGN_OR_RETURN(const StoredModel stored, OpenModel(path, {}));
  std::vector<Candidate> candidates;
  for (const Setting& setting : {Setting{.name = "f32", .kv_dtype = DType::kF32},
                                 {"default"},
                                 {"int8", WeightFormat::kInt8},
                                 {"int4", WeightFormat::kInt4},
                                 {.name = "default, int8 KV", .kv_dtype = DType::kInt8},
                                 {.name = "default, fp8 KV", .kv_dtype = DType::kFp8}}) {
    if (setting.weights != WeightFormat::kAsStored && stored.HasQuantizedWeights()) continue;
    WorkerOptions options = defaults;
    options.load.weights = setting.weights;
    options.kv_dtype = setting.kv_dtype.value_or(defaults.kv_dtype);
    options.is_kv_dtype_auto = !setting.kv_dtype;
    KVRELAY_ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend, CreateBackend(options));
    KVRELAY_ASSIGN_OR_RETURN(PlacedModel placed,
                             PlaceModel(path, options, std::move(backend), CreateBackend));
    candidates.push_back({setting.name, std::move(placed)});
  }
  return candidates;
}

absl::Status Score(std::span<Candidate> candidates, std::span<const Token> tokens,
                   const std::string& reference_path) {
  const auto predict = [&](const Candidate& candidate, std::span<const Token> window) {
    constexpr int kPageSize = 16;
    const PlacedModel& placed = candidate.placed;
    const KvGeometry geometry = placed.model->info().Geometry(kPageSize, placed.options.kv_dtype);
    const int num_pages = kWindowSize / kPageSize + geometry.PagesPerState();
    const auto store =
        CreateKvStore(*placed.backend, placed.model->info().split, geometry, num_pages);
    return PredictWindow(*placed.model, *store, window);
  };
  std::ofstream file;
  if (!reference_path.empty()) {
    file.open(reference_path, std::ios::binary);
    WriteReferenceHeader(file, candidates[0].placed.model->info().vocab_size, tokens);
  }
  for (; !tokens.empty() && file.good(); tokens = tokens.subspan(kWindowSize)) {
    const std::span<const Token> window = tokens.first(kWindowSize);
    const std::vector<float> reference = predict(candidates[0], window);
    if (file.is_open()) WriteReferenceWindow(file, reference);
    candidates[0].score.Add(window, reference, reference);
    for (Candidate& candidate : candidates.subspan(1)) {
      candidate.score.Add(window, predict(candidate, window), reference);
    }
  }
  if (file.is_open()) file.close();
  return file.good() ? absl::OkStatus() : InvalidArgument("cannot write ", reference_path);
}

absl::Status Run(const QualityOptions& options) {
  const WorkerOptions& worker = options.worker;
  KVRELAY_ASSIGN_OR_RETURN(const std::filesystem::path path, FetchModel(worker.model));
  KVRELAY_ASSIGN_OR_RETURN(const std::vector<Token> tokens, ReadTokens(options, path));
  KVRELAY_ASSIGN_OR_RETURN(std::vector<Candidate> candidates, LoadCandidates(path, worker));

  const ModelInfo& info = candidates[0].placed.model->info();
  if (info.max_context < kWindowSize) {
    return InvalidArgument("a window has ", kWindowSize, " tokens, and the model's limit is ",
                           info.max_context);
  }
  if (const Token top = std::ranges::max(tokens); top >= info.vocab_size) {
    return InvalidArgument("the text has token ", top, ", and the model only ", info.vocab_size);
  }
  KVRELAY_RETURN_IF_ERROR(Score(candidates, tokens, options.reference_path));

  Json result = {{"num_windows", options.num_windows},
                 {"window_size", kWindowSize},
                 {"num_scored_tokens", options.num_windows * kNumScored}};
  for (const Candidate& candidate : candidates) {
    result["scores"].push_back({{"weights", candidate.name},
                                {"weight_bytes", candidate.placed.model->info().weight_bytes},
                                {"perplexity", candidate.score.perplexity()},
                                {"kl_divergence", candidate.score.kl_divergence()}});
  }
  std::cout << result << '\n';
  return absl::OkStatus();
}

}  // namespace
}  // namespace kvrelay

int main(int argc, char** argv) {
  kvrelay::QualityOptions options;
  return kvrelay::RunProgram(argc, argv, "kvrelay-quality", "Scores each weight format on a text.",
                             QualityFlags(options), [&] { return kvrelay::Run(options); });
}
