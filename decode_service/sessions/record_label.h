// Which sessions a state directory holds, learnt without opening their records. Beside each record
// lies its label: an empty file whose name has the session's id, owner and name. So a session keeps
// its name however badly its record is damaged, and a worker can answer for it before it has a
// model.
#pragma once

#include <filesystem>
#include <string>
#include <system_error>
#include <vector>

#include "decode_service/sessions/session.h"

namespace kvrelay {

inline constexpr char kRecordSuffix[] = ".session";
inline constexpr char kKvSuffix[] = ".kv";
inline constexpr char kLabelSuffix[] = ".label";

struct RecordLabel {
  SessionKey key;
  std::string name;

  std::string FileName() const;
};

struct FolderContents {
  // One for each record. That of a record without a label file is salvaged from the record.
  std::vector<RecordLabel> labels;
  // Every file that a worker could have written, but for the lock. The folder may hold others.
  std::vector<std::filesystem::path> files;
  std::error_code error;  // set if the lists may be incomplete
};

FolderContents ScanStateDir(const std::filesystem::path& folder);

// What can still be found in a record's bytes, unchecked. The rest is empty.
struct SalvagedRecord {
  RecordLabel label;
  std::string kv_file;
  bool is_fence = false;
};

SalvagedRecord SalvageRecord(const std::filesystem::path& path);

}  // namespace kvrelay
