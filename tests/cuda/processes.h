// Worker processes on the emulated GPUs, or on the CPU.
#pragma once

#include "tests/end_to_end/sessions.h"
#include "tests/support/child.h"

namespace kvrelay::test {

using Words = std::vector<std::string>;

inline constexpr int kOnCpu = -1;

std::filesystem::path EmulatedPath(const std::string& program);

// With the tiny model, on a free port.
Child Spawn(const std::filesystem::path& program, Words arguments, Words environment = {});

struct Process {
  // `fault` is one of those of the stand-in for NCCL.
  Process(const std::string& role, int gpu, Words arguments = {}, const std::string& fault = "");

  std::string Get(const std::string& path) const;
  // That of "kvrelay_<name>_total".
  int64_t Counter(const std::string& name) const;
  // Stops it, and returns its log.
  std::string Stop();

  Child child;
  Client client;
};

// The flags of a decode worker that has every prompt prefilled by these.
Words Behind(std::initializer_list<const Process*> prefills, Words more = {});

v1::GenerateRequest Question(const std::string& more = "");
// The answer of a worker on the CPU.
v1::Choice ExpectedAnswer();
void ExpectClose(const v1::Choice& actual, const v1::Choice& expected);
// Both choices of a question with "n: 2" are close, and a prefill worker supplied all it could.
void ExpectRemoteAndClose(const v1::GenerateResponse& response, const v1::Choice& expected);
// Has a prompt handed off, and compares the two workers' bytes.
void ExpectExactKv(const Process& prefill, const Process& decode);

}  // namespace kvrelay::test
