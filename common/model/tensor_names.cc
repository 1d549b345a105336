#include "common/model/tensor_names.h"

#include <absl/strings/str_replace.h>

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
         std::ranges::none_of(names.skipped, begins_name);
}

}  // namespace

absl::StatusOr<TensorNames> TensorNames::Find(const WeightSource& source,
                                              const ModuleNames& names) {
  TensorNames found(source);
  for (const std::string& source_name : source.Names()) {
    const std::string name = absl::StrReplaceAll(WithoutPrefix(source_name, names), names.aliases);
    if (!IsDecoderWeight(name, names)) continue;
    for (const auto& entry : found.Unstack(name, source_name, names)) {
      if (const auto [first, is_new] = found.places_.insert(entry); !is_new) {
        return InvalidArgument("there are two tensors for one weight: ", source_name, " and ",
                               first->second.source_name);
      }
    }
  }
  return found;
}

// A stack of the wrong form is left whole, and the check against the plan then refuses it.
std::map<std::string, TensorNames::Place> TensorNames::Unstack(const std::string& name,
                                                               const std::string& source_name,
                                                               const ModuleNames& names) const {
  std::vector<const char*> parts;
  if (name.ends_with(".experts.gate_up_proj")) {
    parts = {".gate_proj.weight", ".up_proj.weight"};
    if (names.interleaved_experts) parts = {".gate_up_proj.weight"};
  }
  if (name.ends_with(".experts.down_proj")) parts = {".down_proj.weight"};
  const auto [encoding, shape] = source_->Info(source_name);
  const int num_parts = std::ssize(parts);
  if (parts.empty() || encoding.blocks || shape.size() != 3 || shape[0] < 1 ||
      shape[0] > Routing::kMaxExperts || shape[1] % num_parts != 0) {
    return {{name, {source_name}}};
  }
  std::map<std::string, Place> places;
  const std::string experts = name.substr(0, name.rfind('.') + 1);
  for (int expert = 0; expert < shape[0]; ++expert) {
    for (int part = 0; part < num_parts; ++part) {
      places[Cat(experts, expert, parts[part])] = {source_name, expert, part, num_parts};
    }
  }
  return places;
}

TensorInfo TensorNames::Info(const std::string& name) const {
  const Place& place = places_.at(name);
  TensorInfo info = source_->Info(place.source_name);
  if (place.expert) info.shape = {info.shape[1] / place.num_parts, info.shape[2]};
  return info;
}

std::string_view TensorNames::Read(const std::string& name) const {
  const Place& place = places_.at(name);
  if (!place.expert) return source_->ReadRows(place.source_name, 0, Info(name).num_rows());
  const std::string_view whole = source_->ReadRows(place.source_name, *place.expert, 1);
  const size_t part_bytes = whole.size() / place.num_parts;
  return whole.substr(place.part * part_bytes, part_bytes);
}

QuantizedRows TensorNames::OpenQuantized(const std::string& name) const {
  return source_->OpenQuantized(places_.at(name).source_name);
}

std::vector<std::string_view> TensorNames::StoredBytes(const std::string& name) const {
  if (!Info(name).encoding.blocks) return {Read(name)};
  return source_->StoredBytes(places_.at(name).source_name);
}

bool TensorNames::TieHead(const ModuleNames& names) {
  const std::string head = names.head + ".weight", embedding = names.token_embedding + ".weight";
  if (!places_.contains(head)) return true;
  const bool was_absent = places_.emplace(embedding, places_.at(head)).second;
  if (!was_absent && (Info(embedding) != Info(head) || StoredBytes(embedding) != StoredBytes(head)))
    return false;
  places_.erase(head);
  return true;
}

absl::Status TensorNames::CheckAgainst(const WeightPlan& plan) const {
  std::map<std::string, Place> unused = places_;
  for (const WeightRequest& request : plan.requests()) {
    for (const WantedTensor& wanted : request.tensors) {
      KVRELAY_RETURN_IF_ERROR(Check(request, wanted));
      unused.erase(wanted.name);
    }
  }
  std::erase_if(unused, [&](const auto& entry) { return IsPlaceholderBias(entry.first); });
  if (unused.empty()) return absl::OkStatus();
  const std::string others = unused.size() == 1 ? "" : Cat(" and ", unused.size() - 1, " more");
  return InvalidArgument(
      "tensor ", unused.begin()->first, others,
      " would be left unused; the model's config does not describe these weights");
}

// AutoGPTQ gives every quantised module a bias, which is zero if the model has none there.
bool TensorNames::IsPlaceholderBias(const std::string& name) const {
  const std::string weight = name.substr(0, name.rfind('.') + 1) + "weight";
  return name.ends_with(".bias") && places_.contains(weight) && Info(weight).encoding.blocks &&
         Info(name).encoding.float_type &&
         Read(name).find_first_not_of('\0') == std::string_view::npos;
}

absl::Status TensorNames::Check(const WeightRequest& request, const WantedTensor& wanted) const {
  if (!places_.contains(wanted.name)) {
    return InvalidArgument("tensor ", wanted.name, " is missing, but the model's config needs it");
  }
  const auto [encoding, shape] = Info(wanted.name);
  if (!encoding.float_type && !(encoding.blocks && request.matrix != nullptr)) {
    return Unimplemented("tensor ", wanted.name, " is stored as ", encoding.name, ", but must be ",
                         request.matrix ? "quantised by a supported scheme, or " : "",
                         "BF16, F16 or F32");
  }
  Shape wanted_shape = wanted.shape;
  if (encoding.blocks && request.transposed) std::ranges::reverse(wanted_shape);
  if (shape != wanted_shape) {
    return InvalidArgument("tensor ", wanted.name, " has the shape ", FormatShape(shape),
                           ", but the model's config implies ", FormatShape(wanted_shape));
  }
  return absl::OkStatus();
}

}  // namespace kvrelay
