#include "kernels/cuda/shared_library.h"

#include <dlfcn.h>

#include <stdexcept>
#include <utility>

namespace kvrelay::cuda {

SharedLibrary::SharedLibrary(std::string file_name, const char* symbol)
    : file_name_(std::move(file_name)), handle_(RTLD_DEFAULT) {
  if (dlsym(handle_, symbol) != nullptr) return;
  for (const std::string& path : {file_name_, KVRELAY_CUDA_LIBRARY_DIR "/" + file_name_}) {
    handle_ = dlopen(path.c_str(), RTLD_NOW);
    if (handle_ != nullptr) return;
  }
  throw std::runtime_error("cannot load " + file_name_ + "; add its folder to LD_LIBRARY_PATH");
}

void* SharedLibrary::FindSymbol(const char* name) const {
  if (void* symbol = dlsym(handle_, name)) return symbol;
  throw std::runtime_error(file_name_ + " is too old: it lacks " + name);
}

}  // namespace kvrelay::cuda
