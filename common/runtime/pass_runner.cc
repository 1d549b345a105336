#include "common/runtime/pass_runner.h"

#include <algorithm>
#include <cmath>

#include "common/base/status.h"

namespace kvrelay {
namespace {

// A step of fewer tokens says more about the memory's speed than about a prompt's cost.
constexpr size_t kMinTimedTokens = 8;

}  // namespace

PassRunner::PassRunner(Model& model, KvStore& store, JobHost& host,
                       std::function<Job&(const Sequence&)> job_of, Speculator* speculator,
                       int max_drafts)
    : model_(model),
      store_(store),
      host_(host),
      job_of_(std::move(job_of)),
      speculator_(speculator),
      max_drafts_(max_drafts),
      sampler_(model.CreateSampler()),
      batch_(store.geometry().page_size) {}

absl::Status PassRunner::WarmUp(KvCache& cache) {
  model_.Record(store_);
  const std::vector<Token> tokens(std::min(kWarmUpTokens, host_.limits().max_tokens()), 0);
  PageTable sequence = cache.Match({});
  std::vector<PageCopy> no_copies;
  for (const int num_tokens : {static_cast<int>(tokens.size()) - 1, 1}) {
    if (num_tokens == 0) continue;
    const int num_past = sequence.num_tokens();
    if (sequence.Reserve(num_tokens, no_copies) != Grant::kOk) {
      return absl::ResourceExhaustedError("the device has no memory for the first pages of KV");
    }
    const auto known = std::span(tokens).first(sequence.num_tokens());
    batch_.Clear();
    batch_.Add(known.last(num_tokens), num_past, sequence.pages(), /*wants_logits=*/true);
    const SamplingParams params;
    draws_ = {{.params = &params, .point = {.tokens = known}}};
    drawn_.resize(1);
    const TimePoint start = Clock::now();
    sampler_->Sample(model_.Forward(batch_, store_, [](int) {}), draws_, drawn_);
    NotePrompt(Clock::now() - start);
    KVRELAY_RETURN_IF_ERROR(CheckDrawn(0));
  }
  return absl::OkStatus();
}

void PassRunner::Run(std::span<const StepPlan::Work> work) {
  const TimePoint step_start = Clock::now();
  // Beside a prompt's rows, a draft's row would cost as much as a token does.
  const bool may_draft =
      speculator_ && std::ranges::all_of(work, [](const auto& w) { return w.num_tokens == 1; });
  if (may_draft) PlanDrafts(work);

  const TimePoint start = Clock::now();
  batch_.Clear();
  first_rows_.clear();
  for (auto walk = walks_.begin(); const auto& [track, num_tokens] : work) {
    first_rows_.push_back(std::ssize(batch_.logit_rows()));
    std::span<const DraftTree::Node> drafts;
    if (walk != walks_.end() && walk->track == track) {
      walk->root_row = first_rows_.back();
      drafts = (walk++)->tree->nodes();
    }
    AddToBatch(*track, num_tokens, drafts);
  }
  const int num_rows = std::ssize(batch_.tokens());
  const Rows logits = model_.Forward(batch_, store_, [&](int layer) {
    for (const auto& [track, num_tokens] : work) {
      if (track->state != SequenceState::kExporting) continue;
      job_of_(*track).OnLayerStored(layer, track->num_computed + num_tokens);
    }
  });
  DrawFirstTokens(work, logits);

  const Duration elapsed = Clock::now() - start;
  if (walks_.empty()) NotePrompt(elapsed);
  if (may_draft) speculator_->costs().Observe(std::ssize(work), num_rows, ToSeconds(elapsed));
  if (speculator_ && !may_draft) speculator_->costs().Interrupt();
  Verify(logits);

  EngineTotals& totals = host_.totals();
  totals.num_computed_tokens += num_rows;
  totals.step.Add(Clock::now() - step_start);
  totals.step_sequences.Add(static_cast<double>(work.size()));
  totals.step_tokens.Add(num_rows);
}

// Drafts take only pages that nobody wants, and give them back within the step.
void PassRunner::PlanDrafts(std::span<const StepPlan::Work> work) {
  requests_.clear();
  for (const auto& [track, num_tokens] : work) {
    const Job& job = job_of_(*track);
    const int num_to_come = track->num_missing() == 1 ? job.NumTokensToCome(*track) - 1 : 0;
    if (num_to_come <= 0) continue;
    draws_.clear();
    job.AddDraws(*track, track->num_computed, /*row=*/0, draws_);
    const int max_nodes =
        std::min({max_drafts_, num_to_come, track->horizon - track->num_computed - 1,
                  host_.limits().max_tokens() - track->kv->num_tokens()});
    requests_.push_back({track, draws_.front(), num_to_come, max_nodes});
  }
  if (requests_.empty()) return;

  const std::span<const DraftTree> trees = speculator_->Plan(requests_, std::ssize(work));
  std::vector<PageCopy> copies;
  for (size_t i = 0; i < trees.size(); ++i) {
    Sequence& track = *requests_[i].track;
    if (trees[i].size() == 0 || track.kv->Reserve(trees[i].size(), copies) != Grant::kOk) continue;
    walks_.push_back({&track, &trees[i], track.kv, track.num_slots()});
    host_.totals().num_draft_tokens += trees[i].size();
  }
  for (const PageCopy& copy : copies) store_.CopyPage(copy.from, copy.to);
}

void PassRunner::AddToBatch(const Sequence& track, int num_tokens,
                            std::span<const DraftTree::Node> drafts) {
  const int first_row = std::ssize(batch_.tokens());
  const auto tokens = std::span(track.tokens).subspan(track.num_computed, num_tokens);
  tokens_.assign(tokens.begin(), tokens.end());
  for (const DraftTree::Node& node : drafts) tokens_.push_back(node.token);
  batch_.Add(tokens_, track.num_slots(), track.kv->pages(), /*wants_logits=*/false);
  if (track.provenance.has_long_factors) batch_.UseLongFactors();
  batch_.WantLogits(track.NumLogitRows(num_tokens) + static_cast<int>(drafts.size()));
  for (int i = 0; !track.provenance.is_derived() && i < num_tokens; ++i) {
    batch_.SetPosition(first_row + i, track.provenance.positions.At(track.num_slots() + i));
    if (tokens[i] != kNoToken) continue;
    const auto& [indices, values] = *track.embeddings;
    const size_t row = std::ranges::lower_bound(indices, track.num_computed + i) - indices.begin();
    const size_t size = model_.info().hidden_size;
    batch_.SetEmbedding(first_row + i, std::span(values).subspan(row * size, size));
  }
  for (int i = 0; i < std::ssize(drafts); ++i) {
    batch_.SetParent(first_row + 1 + i, first_row + 1 + drafts[i].parent);
  }
}

// Those that follow the work's own tokens, as opposed to drafts.
void PassRunner::DrawFirstTokens(std::span<const StepPlan::Work> work, Rows logits) {
  draws_.clear();
  for (size_t i = 0; i < work.size(); ++i) {
    const Sequence& track = *work[i].track;
    const int count = track.NumLogitRows(work[i].num_tokens);
    const int first = track.num_computed + work[i].num_tokens - count;
    for (int k = 0; k < count; ++k) {
      job_of_(track).AddDraws(track, first + k, first_rows_[i] + k, draws_);
    }
  }
  drawn_.resize(draws_.size());
  sampler_->Sample(logits, draws_, drawn_);

  first_rows_.push_back(logits.num_rows);
  for (size_t i = 0, end = 0; i < work.size(); ++i) {
    const size_t first = end;
    while (end < draws_.size() && draws_[end].row < first_rows_[i + 1]) ++end;
    Conclude(work[i], first, end);
  }
}

// A level of all the trees at a time, as a draw depends on the tokens before it.
void PassRunner::Verify(Rows logits) {
  while (!walks_.empty()) {
    draws_.clear();
    for (Walk& walk : walks_) walk.has_stopped = walk.has_stopped || !StepDown(walk);
    if (draws_.empty()) break;
    drawn_.resize(draws_.size());
    sampler_->Sample(logits, draws_, drawn_);
    for (size_t next = 0; const Walk& walk : walks_) {
      if (walk.has_stopped) continue;
      Conclude({walk.track, 1}, next, next + 1);
      ++next;
    }
  }
  for (const Walk& walk : walks_) KeepPath(walk);
  walks_.clear();
}

// If the track goes on, and its new token was drafted, adds the draw from that draft's logits.
bool PassRunner::StepDown(Walk& walk) {
  const Sequence& track = *walk.track;
  if (!track.kv || !track.wants_logits) return false;
  const std::optional<int> child = walk.tree->Child(walk.node, track.tokens.back());
  if (!child) return false;
  walk.path[walk.depth++] = walk.node = *child;
  Job& job = job_of_(track);
  job.OnDraftAccepted();
  job.AddDraws(track, track.num_computed, walk.root_row + 1 + *child, draws_);
  return true;
}

// Gathers the accepted drafts' KV behind the root's, and frees the rest.
void PassRunner::KeepPath(const Walk& walk) {
  const int first = walk.root_slot + 1;
  moves_.clear();
  for (int i = 0; i < walk.depth; ++i) {
    if (walk.path[i] != i) moves_.push_back({first + walk.path[i], first + i, 1, /*turns=*/false});
  }
  if (!moves_.empty()) {
    store_.Rewrite({.old_pages = walk.kv->pages(),
                    .new_pages = walk.kv->pages(),
                    .moves = moves_,
                    .attention = model_.info().attention});
  }
  walk.kv->Truncate(first + walk.depth);
  host_.totals().num_accepted_tokens += walk.depth;
}

void PassRunner::Conclude(const StepPlan::Work& work, size_t first_draw, size_t end_draw) {
  Sequence& track = *work.track;
  Job& job = job_of_(track);
  size_t num_scores = 0;
  for (size_t i = first_draw; i < end_draw; ++i) {
    if (absl::Status status = CheckDrawn(i); !status.ok()) job.Abort(std::move(status));
    num_scores += draws_[i].given ? 1 : 0;
  }
  if (job.has_ended()) return;  // perhaps on an earlier track of this batch
  const std::span<SampleResult> drawn =
      std::span(drawn_).subspan(first_draw, end_draw - first_draw);
  track.Advance(work.num_tokens);
  if (num_scores > 0) job.OnScored(track, drawn.first(num_scores));
  if (track.num_missing() == 0) job.OnCaughtUp(track, drawn.subspan(num_scores));
}

absl::Status PassRunner::CheckDrawn(size_t index) const {
  if (drawn_[index].token) return absl::OkStatus();
  return Error(absl::StatusCode::kInternal, "the model's logits at position ",
               draws_[index].point.tokens.size() - 1,
               " are not finite; if a key or value was beyond f16's range, use --kv-dtype bf16 on "
               "every worker and no --wire-dtype f16; otherwise the weights may be damaged or, on "
               "a GPU, need a BF16 checkpoint");
}

void PassRunner::NotePrompt(Duration elapsed) {
  const size_t num_tokens = batch_.tokens().size();
  if (num_tokens < kMinTimedTokens) return;
  const double latest = ToSeconds(elapsed) / static_cast<double>(num_tokens);
  seconds_per_token_ =
      seconds_per_token_ == 0 ? latest : std::lerp(seconds_per_token_, latest, 0.25);
}

}  // namespace kvrelay
