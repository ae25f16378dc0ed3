// Writes down the path of one segment as numbers, and knows the places that it has met before. trail.py has the format.

#pragma once

#include <ATen/SequenceNumber.h>

#include "storages.h"

namespace torch::autograd {
int get_current_graph_task_id();  // its header brings in the whole engine
}

namespace {

enum Role : int64_t { BASE = 1, STATISTICS = 2, WRITTEN = 4, UNUSED = 8, ROLES = 16 };
enum Flags : int64_t { HAS_EFFECTS = 1, BACKWARD = 2, WRITES_OUTSIDE = 4 };
enum Guarding : int64_t { NO_GUARD, GUARD, GUARD_AND_COMPARE };  // as in tracker.py

// The handler's numbers for a node, in the order of `tracker.Work`.
struct Work {
  int64_t form, sizes, coefficients, shape, target, makes, has_effects, guarding;
};

struct Trail : Storages {
  std::vector<int32_t> codes, rows;  // what Python has not been told of
  std::unordered_map<size_t, int64_t> places;
  std::vector<std::pair<size_t, int64_t>> latest_places;  // by position: as a rule it has the same again
  int64_t code_count = 0, declared = 0, flags_so_far = 0;
  size_t anchor = 0;

  void start_at(int64_t root, int64_t declared_count) {
    codes.clear(), rows.clear();
    code_count = 1, declared = declared_count, flags_so_far = 0, anchor = mixed(0, root);
  }

  // False if its place is new. A place is an operator, and how many nodes ago which weight was used for which time.
  bool append(const Work& work, const Ints& operands) {
    int64_t position = ++clock->position;
    int64_t flags = work.has_effects * HAS_EFFECTS + (torch::autograd::get_current_graph_task_id() != -1) * BACKWARD;
    size_t before = codes.size();
    codes.insert(codes.end(), {static_cast<int32_t>(work.form), static_cast<int32_t>(entries.size())});
    anchor = mixed(anchor, 0);
    for (int64_t code : operands) {
      if (code & UNUSED) continue;
      codes.push_back(code);
      int64_t number = code / ROLES;
      auto& entry = entries[number];
      if (number < declared) anchor = mixed(mixed(1, number), ++entry.use_count);
      if (!(code & (WRITTEN | STATISTICS))) continue;
      entry.written_at = position, flags |= !entry.pending * WRITES_OUTSIDE;
      if (work.guarding != NO_GUARD) guard(number, work.guarding == GUARD_AND_COMPARE);
    }
    code_count += codes.size() - before, flags_so_far |= flags;
    size_t count = places.size(), key = mixed(anchor, 2 * work.target + !!(flags & BACKWARD));
    latest_places.resize(std::max<size_t>(latest_places.size(), position + 1));
    auto& place = latest_places[position];
    if (place.first != key) place = *places.try_emplace(key, count).first;
    int64_t autograd_node = (at::sequence_number::peek() - 1) & INT32_MAX;
    for (int64_t cell : {code_count, work.form, work.sizes, work.coefficients, work.shape, work.makes, flags,
                         autograd_node, place.second})
      rows.push_back(cell);
    return places.size() == count;
  }

  static at::Tensor taken(std::vector<int32_t>& numbers) {
    c10::impl::ExcludeDispatchKeyGuard unfollowed(DispatchKey::Fake);
    auto found = at::empty({static_cast<int64_t>(numbers.size())}, at::TensorOptions(c10::kInt).device(c10::kCPU));
    std::ranges::copy(numbers, found.mutable_data_ptr<int32_t>());
    numbers.clear();
    return found;
  }
};

}  // namespace
