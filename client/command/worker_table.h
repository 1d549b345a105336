// The states of workers, as `info` and `doctor` print them.
#pragma once

#include <absl/status/statusor.h>

#include <string>

#include "client/client.h"

namespace kvrelay::command {

// Like Client::ListWorkers(), with the client's target as the address of the worker that answers.
absl::StatusOr<v1::ListWorkersResponse> WorkersOf(const Client& client);

// One line, without the address. For a worker that is down, it gives the cause. It mentions
// numerics that differ from those of the `first` worker in the list.
std::string DescribeWorker(const v1::WorkerState& worker, const v1::WorkerState& first);

// A section of `info`, with a line for each worker.
std::string FormatWorkers(const v1::ListWorkersResponse& list);

}  // namespace kvrelay::command
