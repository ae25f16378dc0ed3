// The CPU's arena: an allocator in front of PyTorch's own, over pages that can be given back one by one.

#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>
#include <unistd.h>

#include "arena.h"

namespace {

c10::Allocator* system_allocator;
Range arena;
std::atomic<uintptr_t> writable{0};  // of its bytes. Only those count against `ulimit -d`
constexpr uintptr_t HUGE_PAGE = 1 << 21;

uintptr_t in_huge_pages(uintptr_t size) { return (size + HUGE_PAGE - 1) & -HUGE_PAGE; }
std::atomic<uintptr_t> lowest{UINTPTR_MAX}, highest{0};  // around every arena so far; read without the lock

void deallocate(void* data) {
  auto address = reinterpret_cast<uintptr_t>(data);
  note(data, 0);
  if (address >= lowest && address < highest) {
    std::lock_guard guard(lock);
    if (let_go(address)) return;
  }
  system_allocator->raw_deallocate(data);
}

// False if the system refuses.
bool make_writable(void* data, size_t size) {
  uintptr_t end = reinterpret_cast<uintptr_t>(data) + size - arena.base;
  if (end <= writable) return true;
  std::lock_guard guard(lock);
  if (!mprotect(reinterpret_cast<void*>(arena.base), in_huge_pages(end), PROT_READ | PROT_WRITE)) {
    return writable = std::max(writable.load(), in_huge_pages(end)), true;
  }
  return let_go(reinterpret_cast<uintptr_t>(data)), false;
}

struct PlanAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    if (!size || !(script || trace)) return system_allocator->allocate(size);
    void* data = script ? planned(arena, size) : nullptr;
    if (!data || !make_writable(data, size)) data = system_allocator->raw_allocate(size);
    note(data, size);
    return {data, data, &deallocate, c10::Device(c10::DeviceType::CPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &deallocate; }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};

// Give the whole pages within [start, stop) that nothing holds back to the system.
void release(uintptr_t start, uintptr_t stop) {
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  auto drop = [](uintptr_t from, uintptr_t to) {
    from = (from + page - 1) / page * page, to = to / page * page;
    if (from < to) madvise(reinterpret_cast<void*>(from), to - from, MADV_DONTNEED);
  };
  for (auto [from, to] : held) {
    if (to <= start || from >= stop) continue;
    drop(start, from);
    start = to;
  }
  drop(start, stop);
}

}  // namespace

extern "C" {

bool lowtide_install() {
  system_allocator = c10::GetCPUAllocator();
  if (!system_allocator->raw_deleter()) return false;
  auto* ours = new PlanAllocator;
  c10::SetCPUAllocator(ours, 1);
  return c10::GetCPUAllocator() == ours;
}

// Make the arena at least this large, and return its address; 0 if the system refuses. No page is touched.
uintptr_t lowtide_reserve(uintptr_t size) {
  std::lock_guard guard(lock);
  auto& [base, capacity] = arena;
  if (size <= capacity) return base;
  size = in_huge_pages(size + 1);
  void* mapped = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) return 0;
#ifdef MADV_HUGEPAGE
  if (size >= (1 << 26)) madvise(mapped, size, MADV_HUGEPAGE);
#endif
  if (holds_any(arena)) {
    release(base, base + capacity);
  } else if (capacity) {
    munmap(reinterpret_cast<void*>(base), capacity);
  }
  base = reinterpret_cast<uintptr_t>(mapped), capacity = size, writable = 0;
  lowest = std::min(lowest.load(), base), highest = std::max(highest.load(), base + size);
  return base;
}

void lowtide_release(uintptr_t from, uintptr_t to) {
  std::lock_guard guard(lock);
  if (from >= writable) return;
  release(arena.base + from, arena.base + std::min(to, arena.capacity));
  auto after = first_from(arena.base + arena.capacity);
  if (after != held.begin() && std::prev(after)->start >= arena.base) from = std::max(from, std::prev(after)->end - arena.base);
  if (from = in_huge_pages(from); to >= writable && from < writable) {
    mprotect(reinterpret_cast<void*>(arena.base + from), writable - from, PROT_NONE);
    writable = from;
  }
}
}
