// Replaces the global operator new with one that counts its calls. Include this in one source file
// of a program of its own, and leave that program out of builds with sanitizers.
#pragma once

#include <atomic>
#include <cstdlib>
#include <new>

namespace kvrelay::test {

inline std::atomic<int> num_allocations = 0;

}  // namespace kvrelay::test

// NOLINTBEGIN(misc-definitions-in-headers): a replacement may not be inline.
void* operator new(size_t size, std::align_val_t alignment) {
  ++kvrelay::test::num_allocations;
  void* memory = nullptr;
  if (posix_memalign(&memory, static_cast<size_t>(alignment), size) != 0) throw std::bad_alloc();
  return memory;
}
void* operator new(size_t size) { return operator new (size, std::align_val_t{16}); }
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }
void operator delete(void* memory, std::align_val_t) noexcept { std::free(memory); }
// NOLINTEND(misc-definitions-in-headers)
