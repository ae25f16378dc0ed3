// A CPU allocator that hands each planned allocation its planned address, and is otherwise PyTorch's own.
//
// It acts only in a thread that has armed it, and it never hands out or releases bytes that are still held:
// a request that the plan did not expect, or whose place is taken, is served by the system.

#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <vector>

namespace {

struct Request {
  int64_t size, offset;  // a size of -1 ends a script; an offset of -1 asks for the system
  int64_t most;          // it also serves another size up to this, since a plan is run on smaller batches too
};
struct Event {
  int64_t address, size;  // a size of 0 is a free
};

constexpr int64_t SCALAR_BYTES = 64;  // as in arena.py

c10::Allocator* system_allocator;
// Never destroyed: tensors may be freed while the process exits.
std::mutex& lock = *new std::mutex;
std::map<uintptr_t, uintptr_t>& held = *new std::map<uintptr_t, uintptr_t>;  // start to end
uintptr_t base, capacity;
std::atomic<uintptr_t> lowest{UINTPTR_MAX}, highest{0};  // around every arena so far; read without the lock
std::atomic<int64_t> missed_bytes{0};

thread_local const Request* script;
thread_local std::vector<bool> served;
thread_local std::vector<Event>* trace;

void* take(int64_t offset, size_t size) {
  std::lock_guard guard(lock);
  if (offset + size > capacity) return nullptr;
  uintptr_t start = base + offset;
  auto next = held.lower_bound(start + size);
  if (next != held.begin() && std::prev(next)->second > start) return nullptr;
  held.emplace_hint(next, start, start + size);
  return reinterpret_cast<void*>(start);
}

void* planned(int64_t size) {
  for (bool exact : {true, false}) {
    for (size_t at = 0; script[at].size >= 0; ++at) {
      if (at == served.size()) served.push_back(false);
      if (served[at] || (exact ? size != script[at].size : size > script[at].most || size <= SCALAR_BYTES)) continue;
      served[at] = true;
      if (script[at].offset < 0) return nullptr;
      void* data = take(script[at].offset, size);
      if (!data) missed_bytes += size;
      return data;
    }
  }
  missed_bytes += size;
  return nullptr;
}

void deallocate(void* data) {
  auto address = reinterpret_cast<uintptr_t>(data);
  if (trace && data) trace->push_back({static_cast<int64_t>(address), 0});
  if (address >= lowest && address < highest) {
    std::lock_guard guard(lock);
    if (held.erase(address)) return;
  }
  system_allocator->raw_deallocate(data);
}

struct PlanAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    if (!size || !(script || trace)) return system_allocator->allocate(size);
    void* data = script ? planned(size) : nullptr;
    if (!data) data = system_allocator->raw_allocate(size);
    if (trace) trace->push_back({reinterpret_cast<int64_t>(data), static_cast<int64_t>(size)});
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
  if (size <= capacity) return base;
  size = (size | ((1 << 21) - 1)) + 1;
  void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) return 0;
#ifdef MADV_HUGEPAGE
  if (size >= (1 << 26)) madvise(mapped, size, MADV_HUGEPAGE);
#endif
  auto inside = held.lower_bound(base);
  if (inside != held.end() && inside->first < base + capacity) {
    release(base, base + capacity);
  } else if (capacity) {
    munmap(reinterpret_cast<void*>(base), capacity);
  }
  base = reinterpret_cast<uintptr_t>(mapped), capacity = size;
  lowest = std::min(lowest.load(), base), highest = std::max(highest.load(), base + size);
  return base;
}

void lowtide_release(uintptr_t from, uintptr_t to) {
  std::lock_guard guard(lock);
  if (from < capacity) release(base + from, base + std::min(to, capacity));
}

void lowtide_arm(const Request* requests) {
  script = requests;
  served.clear();
}

int64_t lowtide_missed_bytes() { return missed_bytes; }

void lowtide_start_trace() { trace = new std::vector<Event>; }

int64_t lowtide_trace_length() { return trace->size(); }

void lowtide_stop_trace(Event* events, int64_t count) {
  std::copy_n(trace->begin(), count, events);
  delete trace;
  trace = nullptr;
}
}
