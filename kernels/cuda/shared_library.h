#pragma once

#include <string>

namespace kvrelay::cuda {

// One of NVIDIA's libraries, loaded for good when it is first needed: merely linking them would
// cost every worker, on a GPU or not, time and memory. Failures throw std::runtime_error.
class SharedLibrary {
 public:
  // Loads nothing if the program already has `symbol`.
  SharedLibrary(std::string file_name, const char* symbol);

  template <typename Function>
  Function* Find(const char* name) const {
    return reinterpret_cast<Function*>(FindSymbol(name));
  }

 private:
  void* FindSymbol(const char* name) const;

  const std::string file_name_;
  void* handle_ = nullptr;
};

// Declares `member`, beside a SharedLibrary named `file`, as a pointer to the function `name`.
#define KVRELAY_IMPORT(member, name) decltype(name)* const member = file.Find<decltype(name)>(#name)

}  // namespace kvrelay::cuda
