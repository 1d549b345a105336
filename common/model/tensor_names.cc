#include "common/model/tensor_names.h"

#include <algorithm>

#include "common/base/status.h"

namespace kvrelay {
namespace {

std::string WithoutPrefix(const std::string& name, const ModuleNames& names) {
  for (const std::string& prefix : names.optional_prefixes) {
    if (name.starts_with(prefix)) return name.substr(prefix.size());
  }
  return name;
}

bool IsDecoderWeight(const std::string& name, const ModuleNames& names) {
  const auto ends_name = [&](const std::string& ending) { return name.ends_with(ending); };
  const auto begins_name = [&](const std::string& start) { return name.starts_with(start); };
  return std::ranges::none_of(names.buffers, ends_name) &&
         std::ranges::none_of(names.other_towers, begins_name);
}

}  // namespace

absl::StatusOr<TensorNames> TensorNames::Find(const WeightSource& source,
                                              const ModuleNames& names) {
  TensorNames found(source);
  for (const std::string& source_name : source.Names()) {
    const std::string name = WithoutPrefix(source_name, names);
    if (!IsDecoderWeight(name, names)) continue;
    if (const auto [first, is_new] = found.source_names_.emplace(name, source_name); !is_new) {
      return InvalidArgument("there are two tensors for one weight: ", source_name, " and ",
                             first->second);
    }
  }
  return found;
}

bool TensorNames::TieHead(const ModuleNames& names) {
  const auto head = source_names_.find(names.head + ".weight");
  if (head == source_names_.end()) return true;
  const auto [embedding, was_absent] =
      source_names_.emplace(names.token_embedding + ".weight", head->second);
  if (!was_absent && !AreEqual(embedding->second, head->second)) return false;
  source_names_.erase(head);
  return true;
}

bool TensorNames::AreEqual(const std::string& a, const std::string& b) const {
  const TensorInfo info = source_->Info(a);
  return info == source_->Info(b) &&
         source_->ReadRows(a, 0, info.num_rows()) == source_->ReadRows(b, 0, info.num_rows());
}

absl::Status TensorNames::CheckAgainst(const WeightPlan& plan) const {
  std::map<std::string, std::string> unused = source_names_;
  for (const WeightRequest& request : plan.requests()) {
    for (const WantedTensor& wanted : request.tensors) {
      KVRELAY_RETURN_IF_ERROR(Check(wanted));
      unused.erase(wanted.name);
    }
  }
  if (unused.empty()) return absl::OkStatus();
  const std::string others = unused.size() == 1 ? "" : Cat(" and ", unused.size() - 1, " more");
  return InvalidArgument("tensor ", unused.begin()->first, others,
                         " would be left unused; config.json does not describe these weights");
}

absl::Status TensorNames::Check(const WantedTensor& wanted) const {
  if (!source_names_.contains(wanted.name)) {
    return InvalidArgument("tensor ", wanted.name, " is missing, but config.json needs it");
  }
  const TensorInfo info = source_->Info(InSource(wanted.name));
  if (!info.encoding.float_type) {
    return Unimplemented("tensor ", wanted.name, " is stored as ", info.encoding.name,
                         "; use a checkpoint in BF16, F16 or F32 that is not quantised");
  }
  if (info.shape != wanted.shape) {
    return InvalidArgument("tensor ", wanted.name, " has the shape ", FormatShape(info.shape),
                           ", but config.json implies ", FormatShape(wanted.shape));
  }
  return absl::OkStatus();
}

}  // namespace kvrelay
