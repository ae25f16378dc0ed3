// The GPU's arena: planned addresses within one block that Python has taken from PyTorch's caching allocator.
//
// That allocator cannot be replaced once a tensor is on the GPU. So its `allocate` alone is redirected, in the table of
// virtual functions. Its cache, its statistics and its limits stay as they are. No CUDA header is needed.

#include <c10/core/Allocator.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "arena.h"

namespace {

using Allocate = c10::DataPtr (*)(c10::Allocator*, size_t);

Allocate native_allocate;
c10::DeleterFnPtr native_delete;
c10::DeviceType kind;
// Each thread has a block of its own, since only the order of one stream makes it safe to use freed bytes at once.
thread_local Range arena;
thread_local c10::DeviceIndex device_index;

void give_back(void* data) {
  note(data, 0);
  std::lock_guard guard(lock);
  let_go(reinterpret_cast<uintptr_t>(data));
}

void delete_traced(void* data) {
  note(data, 0);
  native_delete(data);
}

c10::DataPtr allocate(c10::Allocator* self, size_t asked) {
  size_t size = rounded(asked);
  if (void* data = size && script ? planned(arena, size) : nullptr) {
    note(data, size);
    return {data, data, &give_back, c10::Device(kind, device_index)};
  }
  c10::DataPtr found = native_allocate(self, asked);
  if (size && trace && found.compare_exchange_deleter(native_delete, &delete_traced)) note(found.get(), size);
  return found;
}

}  // namespace

extern "C" {

bool lowtide_install(int device_type, int unit) {
  kind = static_cast<c10::DeviceType>(device_type), unit_bytes = unit;
  c10::Allocator* allocator = c10::GetAllocator(kind);
  native_delete = allocator->raw_deleter();
  // In the Itanium C++ ABI, a pointer to a virtual function is its offset in the table, plus one on x86.
  auto member = &c10::Allocator::allocate;
  uintptr_t offset, page = sysconf(_SC_PAGESIZE);
  std::memcpy(&offset, &member, sizeof offset);
  uintptr_t entry = *reinterpret_cast<uintptr_t*>(allocator) + (offset & ~uintptr_t{1});
  if (!native_delete || mprotect(reinterpret_cast<void*>(entry / page * page), page, PROT_READ | PROT_WRITE)) return false;
  native_allocate = *reinterpret_cast<Allocate*>(entry);
  *reinterpret_cast<Allocate*>(entry) = &allocate;
  return true;
}

void lowtide_use(uintptr_t base, uintptr_t capacity, int index) { arena = {base, capacity}, device_index = index; }

bool lowtide_holds_any(uintptr_t base, uintptr_t capacity) {
  std::lock_guard guard(lock);
  return holds_any({base, capacity});
}
}
