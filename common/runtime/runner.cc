#include "common/runtime/runner.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "common/base/status.h"
#include "common/kv/run_kv_ops.h"

namespace kvrelay {
namespace {

// The time of a smaller pass says more about the memory's speed than about a prompt's cost.
constexpr double kMinTimedTokens = 8;
// The time of a token is an average over about this many.
constexpr double kNumAveragedTokens = 1024;

}  // namespace

ModelRunner::ModelRunner(Model& model, KvStore& store, std::unique_ptr<Speculator> speculator)
    : model_(model),
      store_(store),
      speculator_(std::move(speculator)),
      sampler_(model.CreateSampler()),
      verifier_(*sampler_, store, model.info().attention),
      batch_(store.geometry().page_size) {}

absl::Status ModelRunner::WarmUp(KvManager& kv, int max_tokens) {
  KVRELAY_RETURN_IF_ERROR(model_.Check(store_));
  model_.CaptureGraphs(store_);
  const std::vector<Token> tokens(std::min(kWarmUpTokens, max_tokens), 0);
  PageTable table = kv.NewTable();
  for (const int num_tokens : {static_cast<int>(tokens.size()) - 1, 1}) {
    if (num_tokens == 0) continue;
    const int num_past = table.num_tokens();
    if (table.Reserve(num_tokens) != Grant::kOk) {
      return absl::ResourceExhaustedError("the device has no memory for the first pages of KV");
    }
    const auto known = std::span(tokens).first(table.num_tokens());
    batch_.Clear();
    batch_.Add(known.last(num_tokens), num_past, table.pages(), /*wants_logits=*/true);
    batch_.SetWindowPages(table.window().pages());
    if (kv.is_hybrid()) {
      batch_.AddStateRun({0, num_tokens, table.state().current(), table.state().target()});
      table.state().NoteWritten(table.num_tokens());
    }
    const SamplingParams params;
    const SampleRequest sample{.params = &params, .point = {.tokens = known}};
    SampleResult result;
    const TimePoint start = Clock::now();
    sampler_->Sample(model_.Forward(batch_, store_, [](int) {}), {&sample, 1}, {&result, 1});
    NoteTokenTime(num_tokens, /*has_streams=*/false, Clock::now() - start);
    if (!result.token) return LogitsNotFinite(known.size() - 1);
  }
  return absl::OkStatus();
}

StepOutput& ModelRunner::Submit(const StepInput& input,
                                absl::FunctionRef<void(int layer)> on_layer_stored) {
  RunPending(input);
  output_.swap_in_failures = std::exchange(unreported_failures_, {});
  if (!input.draft_requests.empty()) {
    const TimePoint start = Clock::now();
    output_.drafts = speculator_->Plan(input.draft_requests, input.num_undrafted_rows);
    drafting_time_ = Clock::now() - start;
  }
  if (!input.sequences.empty()) RunPass(input, on_layer_stored);
  return output_;
}

void ModelRunner::RunPending(const StepInput& input) {
  if (input.hands_out_pages || !input.kv_ops.empty()) FinishStartedPass();
  const auto attention = [this](bool has_long_factors) -> const AttentionSpec& {
    return model_.info().AttentionWith(has_long_factors);
  };
  for (SwapInFailure& failure : RunKvOps(input.kv_ops, store_, attention)) {
    unreported_failures_.push_back(std::move(failure));
  }
  for (const DraftId id : input.released_drafts) speculator_->Release(id);
}

void ModelRunner::RunPass(const StepInput& input,
                          absl::FunctionRef<void(int layer)> on_layer_stored) {
  const TimePoint start = input.is_started ? last_pass_end_ : Clock::now();
  bool has_drafts = false, has_prompts = false, has_streams = false, is_whole = true;
  double num_tokens = 0;
  for (const SequenceInput& sequence : input.sequences) {
    has_drafts |= sequence.drafts != nullptr;
    is_whole &= sequence.layers.is_all();
    (sequence.tokens.size() > 1 || !sequence.layers.is_all() ? has_prompts : has_streams) = true;
    num_tokens += sequence.layers.ShareOf(model_.info().num_layers) *
                  static_cast<double>(sequence.tokens.size());
  }
  const Rows logits = input.is_started ? started_logits_
                      : is_whole       ? Forward(input.sequences, on_layer_stored)
                                       : ForwardInParts(input.sequences, on_layer_stored);
  const int64_t num_rows = input.is_started ? logits.num_rows : std::ssize(batch_.tokens());
  output_.samples.resize(input.samples.size());
  if (std::ranges::any_of(input.sequences, &SequenceInput::runs_ahead)) {
    SampleAndRunAhead(input, logits);
  } else if (input.samples.empty()) {
    FinishStartedPass();
  } else {
    sampler_->Sample(logits, input.samples, output_.samples);
    is_running_ahead_ = false;
  }

  last_pass_end_ = Clock::now();
  const Duration pass_time = last_pass_end_ - start;
  if (!has_drafts) NoteTokenTime(num_tokens, has_streams, pass_time);
  if (speculator_ && has_prompts) speculator_->costs().Interrupt();
  if (speculator_ && !has_prompts) {
    speculator_->costs().Observe(std::ssize(input.sequences), num_rows, ToSeconds(pass_time));
  }
  if (has_drafts) verifier_.Verify(input, logits, *speculator_, output_);
  const Duration drafting_time = std::exchange(drafting_time_, {});
  output_.elapsed = Clock::now() - start + (input.is_started ? Duration() : drafting_time);
}

// The next pass is queued behind the sampler, and takes its tokens from there. The device is thus
// at work while the host waits for these results, acts on them and prepares the next samples.
void ModelRunner::SampleAndRunAhead(const StepInput& input, Rows logits) {
  batch_.Clear();
  batch_.SetTokenLookup(sampler_->Start(logits, input.samples, output_.samples));
  for (const SequenceInput& sequence : input.sequences) {
    if (!sequence.runs_ahead) continue;
    const Provenance& provenance = *sequence.provenance;
    const int row = std::ssize(batch_.tokens()), slot = sequence.first_slot + 1;
    batch_.Add({&sequence.first_sample, 1}, slot, sequence.table->pages(), /*wants_logits=*/true);
    batch_.SetWindowPages(sequence.table->window().pages());
    if (provenance.has_long_factors) batch_.UseLongFactors();
    if (!provenance.is_derived()) batch_.SetPosition(row, provenance.positions.At(slot));
  }
  started_logits_ = model_.StartForward(batch_, store_);
  is_running_ahead_ = true;
  sampler_->Finish();
}

void ModelRunner::FinishStartedPass() {
  if (std::exchange(is_running_ahead_, false)) model_.Finish();
}

Rows ModelRunner::Forward(std::span<const SequenceInput> sequences,
                          absl::FunctionRef<void(int layer)> on_layer_stored) {
  batch_.Clear();
  for (const SequenceInput& sequence : sequences) AddToBatch(sequence, /*wants_logits=*/true);
  // A sequence that is being exported samples nothing. Without one, only the sampler has to wait.
  const bool all_sample = std::ranges::all_of(
      sequences, [](const SequenceInput& each) { return each.num_samples > 0; });
  return all_sample ? model_.StartForward(batch_, store_)
                    : model_.Forward(batch_, store_, on_layer_stored);
}

// Cuts the layers wherever a sequence joins or leaves, and runs each part with the sequences that
// it has. Each layer's weights are thus still read once.
Rows ModelRunner::ForwardInParts(std::span<const SequenceInput> sequences,
                                 absl::FunctionRef<void(int layer)> on_layer_stored) {
  const size_t hidden_size = model_.info().hidden_size;
  std::set<int> cuts;
  output_.residuals.clear();
  for (const SequenceInput& sequence : sequences) {
    cuts.insert({sequence.layers.begin, sequence.layers.end});
    const SlotRange tokens{sequence.first_index,
                           sequence.first_index + static_cast<int>(sequence.tokens.size())};
    Residuals& own = output_.residuals.emplace_back(Residuals{sequence.layers.end, tokens});
    own.values.resize(tokens.size() * hidden_size);
    if (sequence.layers.has_first()) continue;
    std::ranges::copy(sequence.residuals->ValuesOf(tokens), own.values.begin());
  }

  Rows logits;
  for (auto cut = cuts.begin(); std::next(cut) != cuts.end(); ++cut) {
    const LayerRange part{*cut, *std::next(cut)};
    batch_.Clear();
    residuals_.clear();
    std::vector<std::span<float>> members;
    for (size_t i = 0; i < sequences.size(); ++i) {
      if (!sequences[i].layers.Contains(part.begin)) continue;
      AddToBatch(sequences[i], /*wants_logits=*/part.has_last());
      const std::span<float> values = members.emplace_back(output_.residuals[i].values);
      residuals_.insert(residuals_.end(), values.begin(), values.end());
    }
    batch_.SetLayers(part, residuals_);
    logits = model_.Forward(batch_, store_, on_layer_stored);
    std::span<const float> results = residuals_;
    for (const std::span<float> values : members) {
      std::ranges::copy(results.first(values.size()), values.begin());
      results = results.subspan(values.size());
    }
  }
  return logits;
}

void ModelRunner::AddToBatch(const SequenceInput& sequence, bool wants_logits) {
  const int first_row = std::ssize(batch_.tokens());
  const Provenance& provenance = *sequence.provenance;
  std::span<const DraftTree::Node> drafts;
  if (sequence.drafts) drafts = sequence.drafts->nodes();

  tokens_.assign(sequence.tokens.begin(), sequence.tokens.end());
  for (const DraftTree::Node& node : drafts) tokens_.push_back(node.token);
  batch_.Add(tokens_, sequence.first_slot, sequence.table->pages(), /*wants_logits=*/false);
  batch_.SetWindowPages(sequence.table->window().pages());
  for (const StateRun& run : sequence.table->state().runs()) batch_.AddStateRun(run);
  if (provenance.has_long_factors) batch_.UseLongFactors();
  if (wants_logits) batch_.WantLogits(sequence.num_logit_rows + static_cast<int>(drafts.size()));

  for (int i = 0; !provenance.is_derived() && i < std::ssize(sequence.tokens); ++i) {
    batch_.SetPosition(first_row + i, provenance.positions.At(sequence.first_slot + i));
    if (sequence.tokens[i] != kNoToken) continue;
    const auto& [indices, values] = *sequence.embeddings;
    const size_t row =
        std::ranges::lower_bound(indices, sequence.first_index + i) - indices.begin();
    const size_t size = model_.info().hidden_size;
    batch_.SetEmbedding(first_row + i, std::span(values).subspan(row * size, size));
  }
  for (int i = 0; i < std::ssize(drafts); ++i) {
    batch_.SetParent(first_row + 1 + i, first_row + 1 + drafts[i].parent);
  }
}

// Streams slow a pass down with their logits, so such a pass only shows how fast a token is at
// least.
void ModelRunner::NoteTokenTime(double num_tokens, bool has_streams, Duration elapsed) {
  if (num_tokens < kMinTimedTokens) return;
  const double latest = ToSeconds(elapsed) / num_tokens;
  if (has_streams && latest >= seconds_per_token_) return;
  num_timed_tokens_ = std::min(num_timed_tokens_, kNumAveragedTokens) + num_tokens;
  seconds_per_token_ = std::lerp(seconds_per_token_, latest, num_tokens / num_timed_tokens_);
}

std::vector<float> ModelRunner::Embed(std::span<const Token> tokens) {
  std::vector<float> embeddings;
  embeddings.reserve(tokens.size() * model_.info().hidden_size);
  while (!tokens.empty()) {
    const size_t count = std::min(Model::kMaxEmbeddedTokens, tokens.size());
    const std::span<const float> values = model_.Embed(tokens.first(count));
    embeddings.insert(embeddings.end(), values.begin(), values.end());
    tokens = tokens.subspan(count);
  }
  return embeddings;
}

KvMemoryManager* ModelRunner::draft_memory() {
  return speculator_ && speculator_->drafter() ? &speculator_->drafter()->memory() : nullptr;
}

}  // namespace kvrelay
