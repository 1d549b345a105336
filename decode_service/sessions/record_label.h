// Finds the sessions in a state directory without opening their records. Beside each record lies
// its label: an empty file whose name holds the session's id, tenant and name. So a session keeps
// its name however badly its record is damaged, and a worker can answer its peers before it has
// loaded a model.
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
  // One for each record. If the label file is missing, the label is salvaged from the record.
  std::vector<RecordLabel> labels;
  // The files that a worker could have written, except the lock. Other files are left out.
  std::vector<std::filesystem::path> files;
  std::error_code error;  // Set if the lists may be incomplete.
};

FolderContents ScanStateDir(const std::filesystem::path& folder);

// The fields that a search of a damaged record's bytes finds. They are not verified, and one that
// is not found is empty.
struct SalvagedRecord {
  RecordLabel label;
  std::string kv_file;
  bool is_fence = false;
};

SalvagedRecord SalvageRecord(const std::filesystem::path& path);

}  // namespace kvrelay
