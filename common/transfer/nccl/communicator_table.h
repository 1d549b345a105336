#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "common/base/clock.h"
#include "kernels/communicator.h"

namespace kvrelay {

struct Link {
  std::string peer;  // its worker id
  uint64_t id = 0;
  int64_t sequence = 0;                  // of the next parcel; for whoever has the turn
  std::unique_ptr<Communicator> device;  // for the link thread
};

// A worker's links, one to a peer at most, and when a peer that failed may be tried again.
// Thread-safe. Whoever removes a link is handed it, to abort.
class LinkTable {
 public:
  // A link gives way to a new one only after this long without use. With more peers than links,
  // some then keep to gRPC, instead of all setting up links without end.
  static constexpr std::chrono::seconds kIdleTime{60};

  LinkTable(int max_links, Duration first_pause)
      : max_links_(max_links), first_pause_(first_pause) {}

  // Null if there is none. Counts as a use.
  std::shared_ptr<Link> Find(const std::string& peer, TimePoint now);

  // Returns the link that made way for it, if one had to. Fails if none can.
  absl::StatusOr<std::shared_ptr<Link>> Add(std::shared_ptr<Link> link, TimePoint now);

  // Returns whether it was there.
  bool Remove(const Link& link);

  // Each failure in a row doubles the pause.
  void NoteFailure(const std::string& peer, TimePoint now);
  void NoteSuccess(const std::string& peer);
  bool MayTry(const std::string& peer, TimePoint now) const;

  std::vector<std::shared_ptr<Link>> All() const;

 private:
  struct Entry {
    std::shared_ptr<Link> link;
    TimePoint last_use;
  };
  struct Pause {
    Duration length{};
    TimePoint end;
  };

  const int max_links_;
  const Duration first_pause_;
  mutable std::mutex mutex_;
  std::map<std::string, Entry> links_;
  std::map<std::string, Pause> pauses_;
};

}  // namespace kvrelay
