#pragma once

#include <variant>
#include <vector>

#include "common/kv/kv_manager.h"

namespace kvrelay::test {

inline std::vector<KvOp> TakeOps(KvManager& kv) {
  std::vector<KvOp> ops;
  kv.TakeOps(ops);
  return ops;
}

// Throws if any other kind of op is queued.
inline std::vector<CopyOp> TakeCopies(KvManager& kv) {
  std::vector<CopyOp> copies;
  for (const KvOp& op : TakeOps(kv)) copies.push_back(std::get<CopyOp>(op));
  return copies;
}

}  // namespace kvrelay::test
