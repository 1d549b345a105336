#include "common/format/torch/zip.h"

#include "common/format/byte_reader.h"

namespace kvrelay::torch {
namespace {

// The fixed part of each kind of record, after PKWARE's APPNOTE.TXT.
struct RecordKind {
  std::string_view signature;
  size_t size;
};
constexpr RecordKind kLocalHeader{"PK\3\4", 30};
constexpr RecordKind kDirectoryEntry{"PK\1\2", 46};
constexpr RecordKind kEnd{"PK\5\6", 22};
constexpr RecordKind kEnd64{"PK\6\6", 56};
constexpr RecordKind kEnd64Locator{"PK\6\7", 20};

constexpr size_t kMaxCommentBytes = 0xFFFF;
constexpr uint64_t kSeeZip64 = 0xFFFF'FFFF;
constexpr uint64_t kZip64Tag = 1;
constexpr uint64_t kMaxMembers = 1 << 20;

struct Record {
  std::string_view fixed;
  std::string_view rest;  // of the file

  uint64_t Field(int offset, int size) const { return LittleEndian(fixed.substr(offset, size)); }
};

absl::StatusOr<Record> RecordAt(std::string_view file, uint64_t offset, const RecordKind& kind) {
  KVRELAY_RETURN_IF_ERROR(Take(file, offset).status());
  KVRELAY_ASSIGN_OR_RETURN(const std::string_view fixed, Take(file, kind.size));
  if (!fixed.starts_with(kind.signature)) return Truncated();
  return Record{fixed, file};
}

struct Directory {
  uint64_t num_members;
  uint64_t offset;
};

absl::StatusOr<Directory> FindDirectory(std::string_view file) {
  const size_t tail = file.size() - std::min(file.size(), kEnd.size + kMaxCommentBytes);
  const size_t found = file.substr(tail).rfind(kEnd.signature);
  if (found == std::string_view::npos) return Truncated();
  KVRELAY_ASSIGN_OR_RETURN(const Record end, RecordAt(file, tail + found, kEnd));
  const auto locator = RecordAt(file, tail + found - kEnd64Locator.size, kEnd64Locator);
  if (!locator.ok()) return Directory{end.Field(10, 2), end.Field(16, 4)};
  KVRELAY_ASSIGN_OR_RETURN(const Record end64, RecordAt(file, locator->Field(8, 8), kEnd64));
  return Directory{end64.Field(32, 8), end64.Field(48, 8)};
}

// The Zip64 field among an entry's extra ones, or nothing.
std::string_view FindZip64Field(std::string_view extra) {
  while (extra.size() >= 4) {
    const std::string_view field = extra.substr(4, LittleEndian(extra.substr(2, 2)));
    if (LittleEndian(extra.substr(0, 2)) == kZip64Tag) return field;
    extra.remove_prefix(4 + field.size());
  }
  return {};
}

absl::StatusOr<std::string_view> FindContents(std::string_view file, const Record& entry,
                                              std::string_view extra) {
  uint64_t size = entry.Field(24, 4);
  uint64_t stored_size = entry.Field(20, 4);
  uint64_t offset = entry.Field(42, 4);
  std::string_view wide = FindZip64Field(extra);
  for (uint64_t* value : {&size, &stored_size, &offset}) {
    if (*value != kSeeZip64) continue;
    KVRELAY_ASSIGN_OR_RETURN(*value, TakeInteger(wide, 8));
  }
  if (size != stored_size) return Truncated();
  KVRELAY_ASSIGN_OR_RETURN(Record local, RecordAt(file, offset, kLocalHeader));
  KVRELAY_RETURN_IF_ERROR(Take(local.rest, local.Field(26, 2) + local.Field(28, 2)).status());
  return Take(local.rest, size);
}

}  // namespace

bool IsZip(std::string_view file) { return file.starts_with(kLocalHeader.signature); }

absl::StatusOr<ZipMembers> ListZip(std::string_view file) {
  KVRELAY_ASSIGN_OR_RETURN(const Directory directory, FindDirectory(file));
  if (directory.num_members > kMaxMembers) {
    return InvalidArgument("the archive has more than ", kMaxMembers, " members");
  }
  ZipMembers members;
  uint64_t offset = directory.offset;
  for (uint64_t i = 0; i < directory.num_members; ++i) {
    KVRELAY_ASSIGN_OR_RETURN(Record entry, RecordAt(file, offset, kDirectoryEntry));
    KVRELAY_ASSIGN_OR_RETURN(const std::string_view name, Take(entry.rest, entry.Field(28, 2)));
    KVRELAY_ASSIGN_OR_RETURN(const std::string_view extra, Take(entry.rest, entry.Field(30, 2)));
    offset = entry.rest.data() - file.data() + entry.Field(32, 2);
    if ((entry.Field(8, 2) & 1) != 0 || entry.Field(10, 2) != 0) {
      return Unimplemented("the member ", name,
                           " is compressed or encrypted; use the file as torch.save wrote it");
    }
    KVRELAY_ASSIGN_OR_RETURN(const std::string_view contents, FindContents(file, entry, extra));
    if (!members.emplace(name, contents).second) {
      return InvalidArgument("the archive has two members named ", name);
    }
  }
  return members;
}

}  // namespace kvrelay::torch
