#include "common/format/gguf/header.h"

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>

#include <algorithm>
#include <bit>
#include <optional>
#include <utility>

#include "common/base/json.h"
#include "common/base/status.h"
#include "common/base/utf8.h"
#include "common/format/byte_reader.h"
#include "common/format/safetensors.h"

namespace kvrelay::gguf {
namespace {

// Each limit is several times what the largest real file needs.
constexpr uint64_t kMaxEntries = 65536;       // Keys, and also tensors.
constexpr uint64_t kMaxElements = 4'000'000;  // In all lists together.
constexpr uint64_t kMaxNameBytes = 1024;      // Of a key or a tensor.
constexpr uint64_t kMaxExtent = 1 << 30;      // Of one dimension.
constexpr uint64_t kMaxFileBytes = 1ULL << 44;
constexpr uint64_t kMaxDimensions = 4;
constexpr uint64_t kDefaultAlignment = 32;

constexpr std::string_view kExtension = ".gguf";

// The types of values, by their numbers in the file.
enum ValueType : uint32_t {
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kF32,
  kBool,
  kString,
  kList,
  kU64,
  kI64,
  kF64
};
constexpr int kValueBytes[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

absl::Status TooMany(std::string_view what, uint64_t count, uint64_t limit) {
  return InvalidArgument("it claims ", count, " ", what, ", and the limit is ", limit,
                         "; the file is damaged, so fetch it again");
}

class HeaderParser {
 public:
  explicit HeaderParser(std::string_view start) : start_(start), rest_(start) {}

  absl::StatusOr<Header> Parse() {
    KVRELAY_RETURN_IF_ERROR(ReadVersion());
    KVRELAY_ASSIGN_OR_RETURN(const uint64_t num_tensors, Count(8, "tensors", kMaxEntries));
    KVRELAY_ASSIGN_OR_RETURN(const uint64_t num_keys, Count(8, "keys", kMaxEntries));
    Header header;
    KVRELAY_RETURN_IF_ERROR(
        ReadEntries(num_keys, "key ", &HeaderParser::ReadValue, header.metadata));
    KVRELAY_RETURN_IF_ERROR(
        ReadEntries(num_tensors, "tensor ", &HeaderParser::ReadTensor, header.tensors));
    KVRELAY_RETURN_IF_ERROR(PlaceTensors(header));
    return header;
  }

 private:
  uint64_t position() const { return start_.size() - rest_.size(); }

  absl::StatusOr<std::string_view> Bytes(uint64_t size) {
    if (size > kMaxHeaderBytes - position()) {
      return InvalidArgument("the header would take more than ", kMaxHeaderBytes,
                             " bytes; the file is damaged, so fetch it again");
    }
    return Take(rest_, size);
  }

  absl::StatusOr<uint64_t> Integer(int size) {
    KVRELAY_ASSIGN_OR_RETURN(const std::string_view bytes, Bytes(size));
    return LittleEndian(bytes);
  }

  absl::StatusOr<uint64_t> Count(int size, std::string_view what, uint64_t limit) {
    KVRELAY_ASSIGN_OR_RETURN(const uint64_t count, Integer(size));
    if (count > limit) return TooMany(what, count, limit);
    return count;
  }

  absl::StatusOr<std::string_view> Text(uint64_t max_bytes) {
    KVRELAY_ASSIGN_OR_RETURN(const uint64_t size, Count(8, "bytes of text", max_bytes));
    KVRELAY_ASSIGN_OR_RETURN(const std::string_view text, Bytes(size));
    if (FindInvalidUtf8(text)) return InvalidArgument("it has a text that is not valid UTF-8");
    return text;
  }

  absl::Status ReadVersion() {
    KVRELAY_RETURN_IF_ERROR(CheckNotLfsPointer(start_));
    KVRELAY_ASSIGN_OR_RETURN(const std::string_view magic, Bytes(4));
    if (magic != "GGUF")
      return InvalidArgument("it is not a GGUF file: it does not start with GGUF");
    KVRELAY_ASSIGN_OR_RETURN(const uint64_t version, Integer(4));
    if (version == 2 || version == 3) return absl::OkStatus();
    if (version != 0 && version % 65536 == 0) {
      return Unimplemented("it is big-endian; use a little-endian file");
    }
    return Unimplemented("it is of GGUF version ", version, ", and only 2 and 3 are supported");
  }

  template <typename Entry>
  absl::Status ReadEntries(uint64_t count, std::string_view what,
                           absl::StatusOr<Entry> (HeaderParser::*read)(),
                           std::map<std::string, Entry, std::less<>>& entries) {
    for (uint64_t i = 0; i < count; ++i) {
      KVRELAY_ASSIGN_OR_RETURN(const std::string_view name, Text(kMaxNameBytes));
      absl::StatusOr<Entry> entry = (this->*read)();
      if (!entry.ok()) return Annotate(entry.status(), Cat(what, name));
      if (!entries.emplace(name, *std::move(entry)).second) {
        return InvalidArgument("it has the ", what, name, " twice");
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Value> ReadValue() {
    Value value;
    KVRELAY_ASSIGN_OR_RETURN(value.type, Integer(4));
    value.is_list = value.type == kList;
    if (value.is_list) {
      KVRELAY_ASSIGN_OR_RETURN(value.type, Integer(4));
      KVRELAY_ASSIGN_OR_RETURN(value.count, Count(8, "elements", kMaxElements));
      num_elements_ += value.count;
      if (num_elements_ > kMaxElements) return TooMany("elements", num_elements_, kMaxElements);
    }
    if (value.type == kList) return Unimplemented("lists of lists are not supported");
    if (value.type > kF64) return InvalidArgument("its type ", value.type, " is unknown");
    const uint64_t first = position();
    KVRELAY_RETURN_IF_ERROR(Bytes(value.count * kValueBytes[value.type]).status());
    for (int64_t i = 0; value.type == kString && i < value.count; ++i) {
      KVRELAY_RETURN_IF_ERROR(Text(kMaxHeaderBytes).status());
    }
    value.bytes = start_.substr(first, position() - first);
    return value;
  }

  absl::StatusOr<Tensor> ReadTensor() {
    KVRELAY_ASSIGN_OR_RETURN(const uint64_t rank, Count(4, "dimensions", kMaxDimensions));
    Tensor tensor{.shape = Shape(std::max<uint64_t>(rank, 1), 1)};
    for (uint64_t i = 0; i < rank; ++i) {
      KVRELAY_ASSIGN_OR_RETURN(tensor.shape[rank - 1 - i],
                               Count(8, "elements in a row", kMaxExtent));
    }
    KVRELAY_ASSIGN_OR_RETURN(const uint64_t type_id, Integer(4));
    KVRELAY_ASSIGN_OR_RETURN(tensor.type, FindType(type_id));
    KVRELAY_ASSIGN_OR_RETURN(tensor.offset, Count(8, "bytes before it", kMaxFileBytes));

    const Type& type = *tensor.type;
    if (tensor.shape.back() % type.unit_size() != 0) {
      return InvalidArgument("its rows have ", tensor.shape.back(), " elements, but ", type.name,
                             " needs a multiple of ", type.unit_size());
    }
    double size_bytes = static_cast<double>(type.unit_bytes) / type.unit_size();
    for (const int64_t extent : tensor.shape) size_bytes *= static_cast<double>(extent);
    if (size_bytes == 0 || size_bytes > kMaxFileBytes) {
      return InvalidArgument("its shape ", FormatShape(tensor.shape), " is empty or too large");
    }
    tensor.size_bytes = static_cast<int64_t>(size_bytes);
    return tensor;
  }

  // Tensors may not overlap, or a small file could ask for any amount of memory.
  absl::Status PlaceTensors(Header& header) const {
    uint64_t alignment = kDefaultAlignment;
    if (const auto key = header.metadata.find("general.alignment"); key != header.metadata.end()) {
      const Value& value = key->second;
      alignment = value.type == kU32 && !value.is_list ? LittleEndian(value.bytes) : 0;
    }
    if (!std::has_single_bit(alignment)) {
      return InvalidArgument("general.alignment must be a 32-bit power of two");
    }
    const auto data_start = static_cast<int64_t>((position() + alignment - 1) & ~(alignment - 1));
    std::multimap<int64_t, std::pair<std::string_view, int64_t>> ends_by_start;
    for (auto& [name, tensor] : header.tensors) {
      tensor.offset += data_start;
      ends_by_start.insert({tensor.offset, {name, tensor.offset + tensor.size_bytes}});
    }
    std::pair<std::string_view, int64_t> last;
    for (const auto& [offset, next] : ends_by_start) {
      if (offset < last.second) {
        return InvalidArgument("the tensors ", last.first, " and ", next.first, " overlap");
      }
      last = next;
    }
    return absl::OkStatus();
  }

  const std::string_view start_;
  std::string_view rest_;
  uint64_t num_elements_ = 0;
};

// Removes one element from `bytes`, which have been checked.
Json TakeElement(uint32_t type, std::string_view& bytes) {
  const int size = type == kString ? 8 : kValueBytes[type];
  const uint64_t bits = *TakeInteger(bytes, size);
  if (type == kString) return *Take(bytes, bits);
  if (type == kF32) return std::bit_cast<float>(static_cast<uint32_t>(bits));
  if (type == kF64) return std::bit_cast<double>(bits);
  if (type != kI8 && type != kI16 && type != kI32 && type != kI64) return bits;
  const int spare_bits = 64 - 8 * size;
  return static_cast<int64_t>(bits << spare_bits) >> spare_bits;
}

// Empty if the key is absent, or is no whole number.
std::optional<int64_t> FindInteger(const Header& header, std::string_view key) {
  const auto found = header.metadata.find(key);
  if (found == header.metadata.end() || found->second.is_list) return std::nullopt;
  const Json value = found->second.ToJson();
  return value.is_number_integer() ? std::optional(value.get<int64_t>()) : std::nullopt;
}

constexpr std::string_view kSplitPattern = "-00000-of-00000";

// The number of files in the set that `stem` belongs to, or 0 if it does not end as kSplitPattern.
int CountSplits(std::string_view stem) {
  if (stem.size() < kSplitPattern.size()) return 0;
  std::string ending(stem.substr(stem.size() - kSplitPattern.size()));
  std::ranges::replace_if(
      ending, [](char c) { return c >= '1' && c <= '9'; }, '0');
  int count = 0;
  const bool fits = ending == kSplitPattern &&
                    absl::SimpleAtoi(std::string(stem.substr(stem.size() - 5)), &count);
  return fits ? count : 0;
}

std::string_view WithoutExtension(std::string_view name) {
  return IsGgufName(name) ? name.substr(0, name.size() - kExtension.size()) : name;
}

std::string SplitName(const std::string& name, int index) {
  const std::string_view numbered = WithoutExtension(name);
  const int count = CountSplits(numbered);
  if (count == 0) return name;
  return Cat(StemOf(name), absl::StrFormat("-%05d-of-%05d", index + 1, count),
             name.substr(numbered.size()));
}

}  // namespace

Json Value::ToJson() const {
  std::string_view rest = bytes;
  if (!is_list) return type == kBool ? Json(rest[0] != 0) : TakeElement(type, rest);
  Json list = Json::array();
  for (int64_t i = 0; i < count; ++i) list.push_back(TakeElement(type, rest));
  return list;
}

absl::StatusOr<Header> ParseHeader(std::string_view start) { return HeaderParser(start).Parse(); }

absl::StatusOr<Header> ParseFile(std::string_view file) {
  KVRELAY_ASSIGN_OR_RETURN(Header header, ParseHeader(file));
  for (auto& [name, tensor] : header.tensors) {
    if (tensor.offset + tensor.size_bytes > std::ssize(file)) {
      return Error(absl::StatusCode::kDataLoss, "the file is truncated: it has ", file.size(),
                   " bytes, and tensor ", name, " ends at ", tensor.offset + tensor.size_bytes,
                   "; fetch it again");
    }
    tensor.bytes = file.substr(tensor.offset, tensor.size_bytes);
  }
  return header;
}

bool IsGgufName(std::string_view name) {
  return absl::EndsWithIgnoreCase(Cat(name), Cat(kExtension));
}

std::string_view StemOf(std::string_view name) {
  const std::string_view stem = WithoutExtension(name);
  return CountSplits(stem) == 0 ? stem : stem.substr(0, stem.size() - kSplitPattern.size());
}

std::vector<std::string> SplitNames(const std::string& name) {
  std::vector<std::string> names(std::max(1, CountSplits(WithoutExtension(name))));
  for (int i = 0; i < std::ssize(names); ++i) names[i] = SplitName(name, i);
  return names;
}

std::string FirstSplitName(const std::string& name) { return SplitName(name, 0); }

absl::StatusOr<Header> JoinSplits(std::vector<Header> splits) {
  Header& whole = splits.front();
  for (int64_t i = 0; i < std::ssize(splits); ++i) {
    // A file that was never split may say that the count is 0.
    const int64_t count = std::max<int64_t>(1, FindInteger(splits[i], "split.count").value_or(1));
    const int64_t index = FindInteger(splits[i], "split.no").value_or(0);
    if (count != std::ssize(splits) || index != i) {
      return InvalidArgument("file ", i + 1, " of ", splits.size(), " says that it is file ",
                             static_cast<uint64_t>(index) + 1, " of ", count,
                             "; the files of a split model must keep their names, which end as in "
                             "-00001-of-00002.gguf");
    }
    if (i == 0) continue;
    whole.tensors.merge(splits[i].tensors);  // A name that is already taken stays behind.
    if (!splits[i].tensors.empty()) {
      return InvalidArgument("tensor ", splits[i].tensors.begin()->first,
                             " is in two of its files, which must come from different models");
    }
  }
  const std::optional<int64_t> expected = FindInteger(whole, "split.tensors.count");
  if (splits.size() > 1 && expected && *expected != std::ssize(whole.tensors)) {
    return InvalidArgument("its files have ", whole.tensors.size(), " tensors and not ", *expected,
                           ", so they must come from different models");
  }
  return std::move(whole);
}

}  // namespace kvrelay::gguf
