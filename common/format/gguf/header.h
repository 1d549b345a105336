// The header of a GGUF file: typed metadata by key, and where each tensor lies after the header.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "common/format/gguf/types.h"
#include "common/format/shape.h"

namespace kvrelay::gguf {

// One value of the metadata. Its bytes have been checked, and are decoded only when they are
// wanted, because a vocabulary is large.
struct Value {
  uint32_t type = 0;  // Of its elements, if it is a list.
  bool is_list = false;
  int64_t count = 1;
  std::string_view bytes;

  // In a list, true and false become 1 and 0.
  nlohmann::json ToJson() const;
};

struct Tensor {
  const Type* type = nullptr;
  Shape shape;         // Outermost first, which is the reverse of the file's order.
  int64_t offset = 0;  // From the start of its file.
  int64_t size_bytes = 0;
  std::string_view bytes;  // Empty if only the header has been read.
};

// It points into the bytes that it was parsed from.
struct Header {
  std::map<std::string, Value, std::less<>> metadata;
  std::map<std::string, Tensor, std::less<>> tensors;
};

// Reads the header from the first bytes of a file. The error is DATA_LOSS if, and only if, more
// bytes could complete it. The time taken is linear in the size of the header, which is limited.
absl::StatusOr<Header> ParseHeader(std::string_view start);

// The same for a whole file, which must hold all its tensors.
absl::StatusOr<Header> ParseFile(std::string_view file);

bool IsGgufName(std::string_view name);

// A model may be split into files named as in "name-00001-of-00003.gguf". Returns the names of all
// files of the set that `name` belongs to, in order, or else `name` alone.
std::vector<std::string> SplitNames(const std::string& name);
std::string FirstSplitName(const std::string& name);

// `name` without ".gguf", and without the numbers of a split.
std::string_view StemOf(std::string_view name);

// Joins the headers of those files. The metadata is the first one's.
absl::StatusOr<Header> JoinSplits(std::vector<Header> splits);

}  // namespace kvrelay::gguf
