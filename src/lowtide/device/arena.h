// What the CPU's and the GPU's arena share: each planned allocation gets its planned address.
//
// An arena acts only in a thread that has armed it, and it never hands out bytes that are still held: a request that
// the plan did not expect, or whose place is taken, goes to PyTorch's own allocator. Each library includes this once.

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

namespace {

struct Request {
  int64_t size, offset;  // a size of -1 ends a script; an offset of -1 asks for PyTorch's allocator
  int64_t most;          // it also serves another size up to this, since a plan is run on smaller batches too
};
struct Event {
  int64_t address, size;  // a size of 0 is a free
};
struct Range {
  uintptr_t base, capacity;
};

constexpr int64_t SCALAR_BYTES = 64;  // as in arena.py

int64_t unit_bytes = 1;  // what the device's allocator rounds a size up to
int64_t rounded(int64_t size) { return (size + unit_bytes - 1) / unit_bytes * unit_bytes; }

// Never destroyed: tensors may be freed while the process exits.
std::mutex& lock = *new std::mutex;
using Spans = std::vector<std::pair<uintptr_t, uintptr_t>>;
Spans& held = *new Spans;  // each start and end, in order. A tree would allocate for each
std::atomic<int64_t> missed_bytes{0};

thread_local const Request* script;
thread_local std::vector<bool> served;
struct Trace {
  std::vector<Event> events;
  Trace* outer;  // it gains these events when this one stops
};
thread_local Trace* trace;

// The caller has the lock, as for the next.
Spans::iterator first_from(uintptr_t address) { return std::ranges::lower_bound(held, address, {}, &Spans::value_type::first); }

bool let_go(uintptr_t address) {
  auto found = first_from(address);
  return found != held.end() && found->first == address && (held.erase(found), true);
}

void* take(const Range& arena, int64_t offset, size_t size) {
  std::lock_guard guard(lock);
  if (offset + size > arena.capacity) return nullptr;
  uintptr_t start = arena.base + offset;
  auto next = first_from(start + size);
  if (next != held.begin() && std::prev(next)->second > start) return nullptr;
  held.emplace(next, start, start + size);
  return reinterpret_cast<void*>(start);
}

// Null if the script has no place for this size.
void* planned(const Range& arena, int64_t size) {
  for (bool exact : {true, false}) {
    for (size_t at = 0; script[at].size >= 0; ++at) {
      if (at == served.size()) served.push_back(false);
      bool suits = exact ? size == rounded(script[at].size) : size <= script[at].most && size > rounded(SCALAR_BYTES);
      if (served[at] || !suits) continue;
      served[at] = true;
      if (script[at].offset < 0) return nullptr;
      void* data = take(arena, script[at].offset, size);
      if (!data) missed_bytes += size;
      return data;
    }
  }
  missed_bytes += size;
  return nullptr;
}

void note(void* data, size_t size) {
  if (trace && data) trace->events.push_back({reinterpret_cast<int64_t>(data), static_cast<int64_t>(size)});
}

// The caller has the lock.
bool holds_any(const Range& arena) {
  auto inside = first_from(arena.base);
  return inside != held.end() && inside->first < arena.base + arena.capacity;
}

}  // namespace

extern "C" {

void lowtide_arm(const Request* requests) {
  script = requests;
  served.clear();
}

int64_t lowtide_missed_bytes() { return missed_bytes; }

void lowtide_start_trace() { trace = new Trace{{}, trace}; }

int64_t lowtide_trace_length() { return trace->events.size(); }

void lowtide_stop_trace(Event* events, int64_t count) {
  std::unique_ptr<Trace> own(std::exchange(trace, trace->outer));
  std::copy_n(own->events.begin(), count, events);
  if (trace) trace->events.insert(trace->events.end(), own->events.begin(), own->events.end());
}
}
