// The directory of a zip archive whose members are not compressed. Weights are read where they lie
// in the mapped file, which an unpacking library would not allow.
#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <string_view>

namespace kvrelay::torch {

// The contents of each member by its name. Both point into the archive.
using ZipMembers = std::map<std::string_view, std::string_view>;

bool IsZip(std::string_view file);

// Reads Zip64 too. Like PyTorch, it does not compare the members with their CRCs.
absl::StatusOr<ZipMembers> ListZip(std::string_view file);

}  // namespace kvrelay::torch
