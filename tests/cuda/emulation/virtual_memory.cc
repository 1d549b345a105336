// The driver's virtual memory API. Touching what is not mapped and accessible ends the process.
#include <cuda.h>
#include <sys/mman.h>

#include <cstring>
#include <map>

#include "tests/cuda/emulation/device.h"

namespace kvrelay::emulation {
namespace {

constexpr size_t kGranuleBytes = 2 << 20;

struct Physical {
  size_t size_bytes;
  int device;
  int num_holders = 1;  // its handle, and its mappings
};

struct Mapping {
  CUmemGenericAllocationHandle memory;
  bool is_accessible = false;
};

struct State {
  std::map<CUdeviceptr, size_t> reservations;
  std::map<CUmemGenericAllocationHandle, Physical> physical;
  std::map<CUdeviceptr, Mapping> mappings;
  CUmemGenericAllocationHandle last_handle = 0;
};

State& TheState() {
  static auto* const state = new State;
  return *state;
}

void* Pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

void Protect(CUdeviceptr address, size_t size, int protection) {
  if (size > 0 && mprotect(Pointer(address), size, protection) != 0) Fail("cannot protect memory");
}

void RequireGranules(size_t size) {
  if (size == 0 || size % kGranuleBytes != 0) Fail("a size is no multiple of the granularity");
}

void LetGo(CUmemGenericAllocationHandle handle) {
  Physical& memory = TheState().physical.at(handle);
  if (--memory.num_holders > 0) return;
  FreeBytes() += memory.size_bytes;
  TheState().physical.erase(handle);
}

Mapping& WholeMapping(CUdeviceptr address, size_t size) {
  const auto found = TheState().mappings.find(address);
  if (found == TheState().mappings.end() ||
      TheState().physical.at(found->second.memory).size_bytes != size) {
    Fail("a range is not one whole mapping");
  }
  return found->second;
}

}  // namespace

void ProtectVirtualMemory(int protection) {
  CUdeviceptr begin = 0, end = 0;
  for (const auto& [address, mapping] : TheState().mappings) {
    if (!mapping.is_accessible) continue;
    if (address != end) {
      Protect(begin, end - begin, protection);
      begin = address;
    }
    end = address + TheState().physical.at(mapping.memory).size_bytes;
  }
  Protect(begin, end - begin, protection);
}

bool IsMapped(const void* data, size_t size_bytes) {
  const auto lock = Lock();
  const auto first = reinterpret_cast<CUdeviceptr>(data);
  for (CUdeviceptr next = first; next < first + size_bytes;) {
    auto found = TheState().mappings.upper_bound(next);
    if (found == TheState().mappings.begin()) return false;
    const auto& [address, mapping] = *--found;
    const Physical& memory = TheState().physical.at(mapping.memory);
    if (!mapping.is_accessible || memory.device != CurrentDevice()) return false;
    if (address + memory.size_bytes <= next) return false;
    next = address + memory.size_bytes;
  }
  return size_bytes > 0;
}

}  // namespace kvrelay::emulation

using namespace kvrelay::emulation;  // NOLINT(google-build-using-namespace)

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  if (attribute != CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)
    Fail("an attribute that is not emulated");
  *value = has_virtual_memory;
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  *size = kGranuleBytes;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t, CUdeviceptr,
                             unsigned long long) {
  const auto lock = Lock();
  RequireGranules(size);
  void* const mapping = mmap(nullptr, size + 2 * kGranuleBytes, PROT_NONE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  madvise(mapping, size + 2 * kGranuleBytes, MADV_HUGEPAGE);
  *address = (reinterpret_cast<CUdeviceptr>(mapping) / kGranuleBytes + 1) * kGranuleBytes;
  TheState().reservations[*address] = size;
  return CUDA_SUCCESS;
}

// The host's addresses stay reserved, so that a stale pointer stays wrong.
CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  const auto lock = Lock();
  const auto node = TheState().reservations.extract(address);
  if (!node || node.mapped() != size) Fail("what was freed is no reservation");
  const auto next = TheState().mappings.lower_bound(address);
  if (next != TheState().mappings.end() && next->first < address + size)
    Fail("a reservation was freed with a mapping in it");
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* properties, unsigned long long) {
  const auto lock = Lock();
  RequireGranules(size);
  if (properties->type != CU_MEM_ALLOCATION_TYPE_PINNED ||
      properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE ||
      properties->location.id != CurrentDevice()) {
    Fail("memory is asked for that is not on the current device");
  }
  if (size > FreeBytes()) return CUDA_ERROR_OUT_OF_MEMORY;
  FreeBytes() -= size;
  TheState().physical[*handle = ++TheState().last_handle] = {size, CurrentDevice()};
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  const auto lock = Lock();
  LetGo(handle);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long) {
  const auto lock = Lock();
  State& state = TheState();
  auto reservation = state.reservations.upper_bound(address);
  if (reservation == state.reservations.begin()) Fail("a mapping lies before any reservation");
  --reservation;
  if (reservation->first + reservation->second < address + size)
    Fail("a mapping lies outside any reservation");
  Physical& memory = state.physical.at(handle);
  if (offset != 0 || size != memory.size_bytes || address % kGranuleBytes != 0)
    Fail("a mapping is not of a whole allocation, at a granule");
  if (!state.mappings.emplace(address, Mapping{handle}).second) Fail("a range is mapped twice");
  ++memory.num_holders;
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc* access,
                        size_t count) {
  const auto lock = Lock();
  Mapping& mapping = WholeMapping(address, size);
  if (count != 1 || access->flags != CU_MEM_ACCESS_FLAGS_PROT_READWRITE ||
      access->location.id != TheState().physical.at(mapping.memory).device) {
    Fail("an access that is not emulated");
  }
  mapping.is_accessible = true;
  const MemoryAccess open;
  std::memset(Pointer(address), -1, size);  // NaN in every float type
  return CUDA_SUCCESS;
}

// Work that is still queued is not waited for, and will crash if it needs the range.
CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  const auto lock = Lock();
  LetGo(WholeMapping(address, size).memory);
  TheState().mappings.erase(address);
  madvise(Pointer(address), size, MADV_DONTNEED);
  return CUDA_SUCCESS;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
