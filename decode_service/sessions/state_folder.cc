#include "decode_service/sessions/state_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <functional>
#include <iterator>
#include <set>
#include <system_error>

#include "common/base/file.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/base/user_folders.h"
#include "common/format/tensor_file.h"
#include "decode_service/sessions/requantized.h"

namespace kvrelay {
namespace {

namespace fs = std::filesystem;

constexpr char kLockName[] = "lock";
constexpr int kWeightsDigits = 12;
// Another worker that exits may remove the default folders' parent while this one is making it.
constexpr int kMaxAttempts = 5;

// Makes each missing level of `path`, durably and for this user alone.
absl::Status MakePrivateFolders(const fs::path& path) {
  std::error_code error;
  if (path.empty() || fs::is_directory(path, error)) return absl::OkStatus();
  KVRELAY_RETURN_IF_ERROR(MakePrivateFolders(path.parent_path()));
  if (mkdir(path.c_str(), 0700) == 0) return SyncFolder(path.parent_path());
  const int cause = errno;
  return fs::is_directory(path, error) ? absl::OkStatus() : WriteFailure(path, cause);
}

absl::Status NoDefaultFolder(const absl::Status& cause) {
  return Error(absl::StatusCode::kFailedPrecondition,
               "there is nowhere to keep sessions: ", cause.message(),
               "; give --state-dir FOLDER or set XDG_STATE_HOME, or keep them in memory only with "
               "--state-dir off");
}

// A lock on the parent of the default folders, held while a worker inspects, picks or removes them.
// IsInUse() briefly takes a folder's own lock, which another worker must not mistake for use.
class RootLock {
 public:
  explicit RootLock(const fs::path& root)
      : fd_(open(root.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)) {
    // Where a folder cannot be locked, as on NFS, each folder's own lock still keeps it safe.
    while (fd_ >= 0 && flock(fd_, LOCK_EX) != 0 && errno == EINTR) {
    }
  }
  RootLock(const RootLock&) = delete;
  ~RootLock() {
    if (fd_ >= 0) close(fd_);
  }

  bool is_removed() const {
    struct stat status {};
    return fd_ < 0 || fstat(fd_, &status) != 0 || status.st_nlink == 0;
  }

 private:
  const int fd_;
};

bool IsInUse(const fs::path& folder) {
  const int fd = open((folder / kLockName).c_str(), O_RDONLY | O_CLOEXEC);
  if (fd < 0) return errno != ENOENT;
  const bool is_locked = flock(fd, LOCK_SH | LOCK_NB) != 0;
  close(fd);
  return is_locked;
}

std::set<fs::path> FoldersIn(const fs::path& root) {
  std::set<fs::path> folders;
  std::error_code error, ignored;
  for (fs::directory_iterator it(root, error), end; !error && it != end; it.increment(error)) {
    if (it->is_directory(ignored)) folders.insert(it->path());
  }
  return folders;
}

// Removes a folder that has no session, unless someone else's files are in it.
void RemoveIfUnused(const fs::path& folder, const FolderContents& contents) {
  if (contents.error || !contents.labels.empty()) return;
  for (const fs::path& file : contents.files) unlink(file.c_str());
  unlink((folder / kLockName).c_str());
  rmdir(folder.c_str());
}

std::string CheckpointFolderName(const DefaultStateDir& home, const Fingerprint& model) {
  return Cat(home.address, "-", model.weights.substr(0, kWeightsDigits));
}

// Whether --weights quantises the model. How a checkpoint itself is stored shows in its digest.
bool HasQuantizer(const Fingerprint& model) { return WeightFormatOf(model) != model.quantization; }

// The name of a new folder. If that is taken, a dot and a number are added.
std::string FolderName(const DefaultStateDir& home, const Fingerprint& model) {
  return Cat(CheckpointFolderName(home, model),
             HasQuantizer(model) ? "-" + model.quantization : "");
}

// Whether the folder is named for this address and model, with any version of its quantiser.
bool IsFolderFor(const fs::path& folder, const DefaultStateDir& home, const Fingerprint& model) {
  const std::string name = folder.filename(), base = CheckpointFolderName(home, model);
  if (!HasQuantizer(model)) return name == base || name.starts_with(base + ".");
  return name.starts_with(Cat(base, "-", WeightFormatOf(model), "-"));
}

}  // namespace

absl::StatusOr<DefaultStateDir> FindDefaultStateDir(const std::string& host, int port,
                                                    const std::string& command) {
  const fs::path fallback = HomeFolder() / ".local/state";
  const fs::path given = PathVariable({"XDG_STATE_HOME"}, fallback);
  // The XDG specification says to ignore a relative path.
  const fs::path root = (given.is_absolute() ? given : fallback) / "kvrelay/sessions";
  fs::path nearest = root;
  std::error_code error;
  while (!fs::exists(nearest, error) && nearest.has_relative_path())
    nearest = nearest.parent_path();
  if (!fs::is_directory(nearest, error)) return NoDefaultFolder(WriteFailure(root, ENOTDIR));
  if (access(nearest.c_str(), W_OK | X_OK) != 0) return NoDefaultFolder(WriteFailure(root, errno));

  // These hosts share a folder, so that a worker keeps its sessions when it is opened to the
  // network.
  const std::set<std::string> usual_hosts = {"127.0.0.1", "localhost", "::1", "0.0.0.0", "::"};
  return DefaultStateDir{root, usual_hosts.contains(host) ? Cat(port) : Cat(host, "_", port),
                         Cat(std::hash<std::string>()(command))};
}

std::vector<RecordLabel> ListPossibleSessions(const SessionOptions& options) {
  if (!options.state_dir.empty()) return ScanStateDir(options.state_dir).labels;
  std::vector<RecordLabel> labels;
  if (!options.default_dir) return labels;
  for (const fs::path& folder : FoldersIn(options.default_dir->root)) {
    if (folder.filename().string().starts_with(options.default_dir->address + "-"))
      std::ranges::move(ScanStateDir(folder).labels, std::back_inserter(labels));
  }
  return labels;
}

StateFolder::StateFolder(const fs::path& path) : path_(path), lock_(path / kLockName) {}

absl::StatusOr<std::unique_ptr<StateFolder>> StateFolder::Open(const SessionOptions& options,
                                                               const Fingerprint& model) {
  if (!options.state_dir.empty()) return Lock(options.state_dir);
  for (int attempt = 1;; ++attempt) {
    absl::StatusOr<std::unique_ptr<StateFolder>> folder = OpenDefault(*options.default_dir, model);
    if (folder.ok()) return folder;
    if (attempt == kMaxAttempts) return NoDefaultFolder(folder.status());
  }
}

absl::StatusOr<std::unique_ptr<StateFolder>> StateFolder::Lock(const fs::path& path) {
  KVRELAY_RETURN_IF_ERROR(Annotate(MakePrivateFolders(path), "cannot make --state-dir"));
  std::unique_ptr<StateFolder> folder(new StateFolder(path));
  KVRELAY_ASSIGN_OR_RETURN(const bool is_ours, folder->lock_.TryAcquire());
  if (!is_ours) {
    return Error(absl::StatusCode::kFailedPrecondition, "another worker is using --state-dir ",
                 path.string(), "; give each its own");
  }
  chmod((path / kLockName).c_str(), 0600);
  return folder;
}

absl::StatusOr<std::unique_ptr<StateFolder>> StateFolder::OpenDefault(const DefaultStateDir& home,
                                                                      const Fingerprint& model) {
  KVRELAY_RETURN_IF_ERROR(MakePrivateFolders(home.root));
  const RootLock root_lock(home.root);
  if (root_lock.is_removed()) return WriteFailure(home.root, ENOENT);

  const std::string name = FolderName(home, model);
  std::vector<StoppedFolder> stopped;
  fs::path chosen, busy;
  for (const fs::path& folder : FoldersIn(home.root)) {
    if (IsInUse(folder)) {
      if (IsFolderFor(folder, home, model)) busy = folder;
      continue;
    }
    FolderContents contents = ScanStateDir(folder);
    RemoveIfUnused(folder, contents);  // A worker that is killed leaves its folder behind.
    if (contents.labels.empty() && !contents.error) continue;
    stopped.push_back({folder, std::move(contents.labels)});
    if (!IsFolderFor(folder, home, model)) continue;
    // A folder's lock file says which command used it last.
    const auto is_ours = [&](const fs::path& each) {
      return ReadFile(each / kLockName).value_or("") == home.command_hash;
    };
    if (chosen.empty() || (!is_ours(chosen) && is_ours(folder))) chosen = folder;
  }
  const bool is_new = chosen.empty();
  for (int number = 1; chosen.empty() || (is_new && IsPresent(chosen)); ++number)
    chosen = home.root / (number == 1 ? name : Cat(name, ".", number));

  KVRELAY_ASSIGN_OR_RETURN(std::unique_ptr<StateFolder> folder, Lock(chosen));
  std::ofstream(chosen / kLockName) << home.command_hash;
  std::erase_if(stopped, [&](const StoppedFolder& each) { return each.path == chosen; });
  if (is_new && !busy.empty()) {
    LogInfo("a running worker with the same model and --listen has the sessions in ", busy.string(),
            ", so this one starts without any");
  }
  for (const auto& [path, labels] : stopped) {
    LogLine(is_new ? LogLevel::kWarning : LogLevel::kInfo,
            Cat("a worker with another port, model or --weights has left ", labels.size(),
                " sessions in ", path.string(), "; to use them, start with that model and ",
                "--state-dir ", path.string()));
  }
  folder->is_default_ = true;
  folder->stopped_ = std::move(stopped);
  return folder;
}

StateFolder::~StateFolder() {
  if (!is_default_) return;
  const fs::path root = path_.parent_path();
  const RootLock root_lock(root);
  RemoveIfUnused(path_, ScanStateDir(path_));
  if (rmdir(root.c_str()) == 0) rmdir(root.parent_path().c_str());
}

absl::Status StateFolder::CheckNotLeftBehind(const SessionKey& key, const std::string& name) const {
  const auto is_wanted = [&](const RecordLabel& label) {
    return name.empty() ? label.key == key : label.key.tenant == key.tenant && label.name == name;
  };
  for (const auto& [path, labels] : stopped_) {
    const auto found = std::ranges::find_if(labels, is_wanted);
    if (found == labels.end()) continue;
    const RootLock root_lock(path_.parent_path());
    if (!IsPresent(path / (found->key.id + kRecordSuffix)) || IsInUse(path)) continue;
    return Error(absl::StatusCode::kFailedPrecondition, "session \"", name.empty() ? key.id : name,
                 "\" is not on this worker: one with another port, model or --weights left it in ",
                 path.string(), "; start a worker with that model and --state-dir ", path.string(),
                 name.empty() ? "" : ", or make a new one here with `kvrelay session create`");
  }
  return absl::OkStatus();
}

}  // namespace kvrelay
