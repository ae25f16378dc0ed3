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

int64_t unit_bytes = 1;  // what the device's allocator rounds a size up to: a power of two
int64_t rounded(int64_t size) { return (size + unit_bytes - 1) & -unit_bytes; }

// Never destroyed: tensors may be freed while the process exits.
std::mutex& lock = *new std::mutex;
struct Span {
  uintptr_t start, end;  // unlike a pair, these are moved as plain bytes
};
using Spans = std::vector<Span>;
Spans& held = *new Spans;  // in order. A tree would allocate for each
std::atomic<int64_t> missed_bytes{0};

thread_local const Request* script;
thread_local std::vector<char> served;
struct Trace {
  std::vector<Event> events;
  Trace* outer;  // it gains these events when this one stops
};
thread_local Trace* trace;

// The caller has the lock, as for the next.
Spans::iterator first_from(uintptr_t address) {
  auto first = held.begin();
  for (size_t count = held.size(); count > 1; count -= count / 2) {  // with no branch to mispredict
    first += (first[count / 2 - 1].start < address) * (count / 2);
  }
  return first + (first != held.end() && first->start < address);
}

bool let_go(uintptr_t address) {
  auto found = first_from(address);
  return found != held.end() && found->start == address && (held.erase(found), true);
}

void* take(const Range& arena, int64_t offset, size_t size) {
  std::lock_guard guard(lock);
  if (offset + size > arena.capacity) return nullptr;
  uintptr_t start = arena.base + offset;
  auto next = first_from(start + size);
  if (next != held.begin() && std::prev(next)->end > start) return nullptr;
  held.insert(next, {start, start + size});
  return reinterpret_cast<void*>(start);
}

// Null if the script has no place for this size.
void* planned(const Range& arena, int64_t size) {
  const Request* requests = script;  // each look at a thread's variable is a call
  auto& is_served = served;
  for (bool exact : {true, false}) {
    for (size_t at = 0; requests[at].size >= 0; ++at) {
      if (at == is_served.size()) is_served.push_back(false);
      bool suits = exact ? size == rounded(requests[at].size) : size <= requests[at].most && size > rounded(SCALAR_BYTES);
      if (is_served[at] || !suits) continue;
      is_served[at] = true;
      if (requests[at].offset < 0) return nullptr;
      void* data = take(arena, requests[at].offset, size);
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
  return inside != held.end() && inside->start < arena.base + arena.capacity;
}

}  // namespace

extern "C" {

void lowtide_arm(const Request* requests) {
  script = requests;
  if (requests) served.clear();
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
