#include "common/worker/draft_model.h"

#include "common/base/status.h"
#include "common/text/tokenizer.h"
#include "common/worker/fetch_model.h"

namespace kvrelay {
namespace {

// One token in this many may differ. Related models often rename a few special tokens, which only
// costs a rejected draft now and then.
constexpr int kTokensPerMismatch = 100;

absl::Status CompareTokenizers(const ModelFiles& files, const ModelFiles& draft_files) {
  KVRELAY_ASSIGN_OR_RETURN(const auto ours, Tokenizer::Load(files));
  KVRELAY_ASSIGN_OR_RETURN(const auto theirs, Tokenizer::Load(draft_files));
  int num_different = 0;
  for (Token token = 0; token < ours->vocab_size(); ++token) {
    num_different += ours->BytesOf(token) != theirs->BytesOf(token);
  }
  if (num_different * kTokensPerMismatch <= ours->vocab_size()) return absl::OkStatus();
  return InvalidArgument("its tokenizer gives ", num_different, " of ", ours->vocab_size(),
                         " ids another text than --model's; use a model of the same family");
}

absl::StatusOr<StoredModel> Open(const WorkerOptions& options, const StoredModel& model) {
  KVRELAY_ASSIGN_OR_RETURN(const std::filesystem::path path, FetchModel(options.draft_model));
  KVRELAY_ASSIGN_OR_RETURN(StoredModel draft, OpenModel(path, options.load));
  if (draft.config.is_hybrid()) {
    return Unimplemented(
        "it has recurrent layers, whose state cannot go back to before a rejected draft; use a "
        "model that has only attention, or leave the flag out");
  }
  if (draft.config.vocab_size != model.config.vocab_size) {
    return InvalidArgument("it has ", draft.config.vocab_size, " tokens and --model has ",
                           model.config.vocab_size, "; use a model with the same vocabulary");
  }
  KVRELAY_ASSIGN_OR_RETURN(const ModelFiles files, OpenModelFiles(model.path));
  KVRELAY_ASSIGN_OR_RETURN(const ModelFiles draft_files, OpenModelFiles(path));
  KVRELAY_RETURN_IF_ERROR(CompareTokenizers(files, draft_files));
  return draft;
}

}  // namespace

absl::StatusOr<std::optional<StoredModel>> OpenDraftModel(const WorkerOptions& options,
                                                          const StoredModel& model) {
  if (options.draft_model.empty()) return std::nullopt;
  absl::StatusOr<StoredModel> draft = Open(options, model);
  if (!draft.ok()) return Annotate(draft.status(), "--draft-model");
  return *std::move(draft);
}

}  // namespace kvrelay
