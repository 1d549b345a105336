#include "common/format/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>
#include <tuple>

#include "common/base/json.h"
#include "common/base/status.h"

namespace kvrelay {
namespace {

static_assert(std::endian::native == std::endian::little);

template <typename... Pieces>
absl::Status Truncated(const Pieces&... pieces) {
  return Error(absl::StatusCode::kDataLoss, "the file is truncated: ", pieces...,
               "; fetch it again");
}

absl::StatusOr<std::vector<int64_t>> ReadSizes(const Json& entry, std::string_view key) {
  const auto is_size = [](const Json& value) {
    return value.is_number_unsigned() &&
           value.get<uint64_t>() <= std::numeric_limits<int64_t>::max();
  };
  const Json* list = FindMember(entry, key);
  if (!list || !list->is_array() || !std::all_of(list->begin(), list->end(), is_size)) {
    return InvalidArgument("its ", key, " must be a list of non-negative integers");
  }
  return list->get<std::vector<int64_t>>();
}

absl::StatusOr<Tensor> ReadTensor(const Json& entry, std::string_view data) {
  const Json* dtype = FindMember(entry, "dtype");
  if (!dtype || !dtype->is_string()) return InvalidArgument("its dtype must be a string");
  Tensor tensor{.dtype = dtype->get<std::string>()};
  int64_t size_bytes = ElementSize(tensor.dtype);
  if (size_bytes == 0) return Unimplemented("its dtype ", tensor.dtype, " is unknown");

  KVRELAY_ASSIGN_OR_RETURN(tensor.shape, ReadSizes(entry, "shape"));
  for (const int64_t extent : tensor.shape) {
    if (__builtin_mul_overflow(size_bytes, extent, &size_bytes)) {
      return InvalidArgument("its shape ", FormatShape(tensor.shape), " is too large");
    }
  }

  KVRELAY_ASSIGN_OR_RETURN(const std::vector<int64_t> offsets, ReadSizes(entry, "data_offsets"));
  if (offsets.size() != 2 || offsets[1] - offsets[0] != size_bytes) {
    return InvalidArgument("its data_offsets ", FormatShape(offsets), " do not span the ",
                           size_bytes, " bytes of ", tensor.dtype, " ", FormatShape(tensor.shape));
  }
  if (offsets[1] > data.size()) {
    return Truncated("it has ", data.size(), " bytes of data and needs at least ", offsets[1]);
  }
  tensor.bytes = data.substr(offsets[0], size_bytes);
  return tensor;
}

absl::StatusOr<std::map<std::string, std::string>> ReadMetadata(const Json& header) {
  std::map<std::string, std::string> metadata;
  const Json* members = FindMember(header, "__metadata__");
  if (!members) return metadata;
  if (!members->is_object()) return InvalidArgument("__metadata__ must be an object");
  for (const auto& [key, value] : members->items()) {
    if (!value.is_string()) return InvalidArgument("__metadata__.", key, " must be a string");
    metadata[key] = value.get<std::string>();
  }
  return metadata;
}

absl::Status CheckCoverage(const std::map<std::string, Tensor>& tensors, std::string_view data) {
  std::vector<std::tuple<size_t, size_t, std::string_view>> extents;
  for (const auto& [name, tensor] : tensors) {
    extents.emplace_back(tensor.bytes.data() - data.data(), tensor.bytes.size(), name);
  }
  std::sort(extents.begin(), extents.end());
  size_t covered = 0;
  for (const auto& [offset, size, name] : extents) {
    if (offset < covered) return InvalidArgument("tensor ", name, " overlaps another");
    if (offset > covered) return InvalidArgument("there is a gap before tensor ", name);
    covered += size;
  }
  if (covered < data.size()) {
    return InvalidArgument("the last ", data.size() - covered, " bytes belong to no tensor");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string_view> FindHeader(std::string_view file) {
  KVRELAY_RETURN_IF_ERROR(CheckNotLfsPointer(file));
  uint64_t size = 0;
  if (file.size() < sizeof size) return Truncated("it has only ", file.size(), " bytes");
  std::memcpy(&size, file.data(), sizeof size);
  if (size > kMaxHeaderBytes) {
    return InvalidArgument("not a safetensors file: its header would take ", size, " bytes");
  }
  if (size > file.size() - sizeof size) {
    return Truncated("it has ", file.size(), " bytes and its header alone takes ", size);
  }
  return file.substr(sizeof size, size);
}

}  // namespace

int ElementSize(std::string_view dtype) {
  static constexpr std::pair<std::string_view, int> kSizes[] = {
      {"BOOL", 1}, {"U8", 1},  {"I8", 1},  {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"F8_E8M0", 1},
      {"U16", 2},  {"I16", 2}, {"F16", 2}, {"BF16", 2},    {"U32", 4},     {"I32", 4},
      {"F32", 4},  {"U64", 8}, {"I64", 8}, {"F64", 8}};
  for (const auto& [name, size] : kSizes) {
    if (name == dtype) return size;
  }
  return 0;
}

std::optional<DType> Tensor::FloatType() const {
  if (dtype == "F32") return DType::kF32;
  if (dtype == "F16") return DType::kF16;
  if (dtype == "BF16") return DType::kBF16;
  return std::nullopt;
}

absl::Status CheckNotLfsPointer(std::string_view file) {
  if (!file.starts_with("version https://git-lfs")) return absl::OkStatus();
  return InvalidArgument("this is a Git LFS pointer, not the file itself; run `git lfs pull`");
}

absl::StatusOr<Safetensors> ParseSafetensors(std::string_view file) {
  KVRELAY_ASSIGN_OR_RETURN(const std::string_view text, FindHeader(file));
  const std::string_view data = file.substr(sizeof(uint64_t) + text.size());
  const absl::StatusOr<Json> header = ParseJson(text);
  if (!header.ok()) return Annotate(header.status(), "safetensors header");
  if (!header->is_object()) return InvalidArgument("the safetensors header is not a JSON object");

  Safetensors parsed;
  KVRELAY_ASSIGN_OR_RETURN(parsed.metadata, ReadMetadata(*header));
  for (const auto& [name, entry] : header->items()) {
    if (name == "__metadata__") continue;
    absl::StatusOr<Tensor> tensor = ReadTensor(entry, data);
    if (!tensor.ok()) return Annotate(tensor.status(), Cat("tensor ", name));
    parsed.tensors.emplace(name, *std::move(tensor));
  }
  KVRELAY_RETURN_IF_ERROR(CheckCoverage(parsed.tensors, data));
  return parsed;
}

}  // namespace kvrelay
