// Numbers the storages of one call in order of first use, and makes the pending ones, which have a size and no data.

#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <mutex>
#include <unordered_map>

#include "sharing.h"

namespace {

using c10::DispatchKey;
using Ints = std::vector<int64_t>;
using Tensors = std::vector<at::Tensor>;

constexpr int64_t NONE = -1;

// PyTorch 2.11 has no function that clears this flag. An explicit instantiation may name a private member.
bool& forbids_access(StorageImpl& storage);
template <bool StorageImpl::* flag>
struct Flag {
  friend bool& forbids_access(StorageImpl& storage) { return storage.*flag; }
};
template struct Flag<&StorageImpl::throw_on_immutable_data_ptr_>;

// Outlives its call for as long as one of that call's storages has no data.
struct Clock {
  std::mutex lock;
  int64_t position = 0;
  Ints deaths;  // pairs of a storage's number and a position
};
struct Life {
  std::shared_ptr<Clock> clock;
  int64_t number;
  static void end(void* context) {
    std::unique_ptr<Life> life(static_cast<Life*>(context));
    std::lock_guard guard(life->clock->lock);
    life->clock->deaths.insert(life->clock->deaths.end(), {life->number, life->clock->position});
  }
};

// It was made pending, and has not got its bytes. A spilled one is different: its plan will bring them back.
bool awaits_data(StorageImpl& storage) { return storage._mutable_data_ptr_no_checks().get_deleter() == &Life::end; }

// What tells that another thread has written to a storage from outside.
struct Witness {
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
  c10::VariableVersion counter;
  uint32_t version;
};

struct Entry {
  c10::weak_intrusive_ptr<StorageImpl> storage;  // so that its address is not reused
  bool pending = false, visible = false, held = false, retired = false, filled = false;
  int64_t origin_bytes = 0, seen_at = NONE, written_at = 0, use_count = 0;
  int64_t size_bytes = 0;  // from outside: the most that one tensor in it has spanned
  size_t base = 0;         // a hash of the layout that it was made with, or first used with
  at::Tensor alias;        // what plans use
  std::optional<Witness> witness;
  c10::Storage guarded;  // the user's storage, while its bytes are in the alias's

  // No tensor is left in it, though a checkpoint may hold it through its Python object.
  bool is_dead() const { return storage.expired() || storage.use_count() == python_references(*storage._unsafe_get_target()); }
};

struct Verdict {
  c10::weak_intrusive_ptr<StorageImpl> storage;
  bool visible;
};

struct NewTensor {
  Ints shape, stride;
  int64_t offset, size_bytes;
  c10::ScalarType dtype;
  c10::Device device;
  bool conj = false, neg = false;
};

at::Tensor tensor_on(c10::Storage storage, c10::ScalarType dtype, c10::IntArrayRef shape, c10::IntArrayRef stride,
                     int64_t offset) {
  auto keys = c10::DispatchKeySet(storage.device().is_cuda() ? DispatchKey::CUDA : DispatchKey::CPU);
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(shape, stride, offset);
  return tensor;
}

int64_t span_bytes(const at::Tensor& tensor) {
  int64_t span = tensor.numel() > 0;
  for (int64_t dim = 0; span && dim < tensor.dim(); ++dim) span += (tensor.size(dim) - 1) * tensor.stride(dim);
  return span * tensor.element_size();
}

size_t mixed(size_t hash, int64_t part) { return (hash ^ (hash >> 29) ^ part) * 0x9e3779b97f4a7c15 + 1; }

size_t layout_hash(const at::Tensor& tensor) {
  size_t hash = 4 * static_cast<size_t>(tensor.scalar_type()) + 2 * tensor.is_conj() + tensor.is_neg();
  auto mix = [&](int64_t part) { hash = mixed(hash, part); };
  mix(tensor.dim()), mix(tensor.storage_offset());
  for (auto part : tensor.sizes()) mix(part);
  for (auto part : tensor.strides()) mix(part);
  return hash;
}

// The same layout in this storage. The step's Python cannot change it.
at::Tensor alias_in(c10::Storage storage, const at::Tensor& tensor) {
  auto alias =
      tensor_on(std::move(storage), tensor.scalar_type(), tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

// Moves the bytes of `source` into a storage that has none.
void move_bytes(const at::Tensor& tensor, const at::Tensor& source) {
  auto &to = storage_of(tensor), &from = storage_of(source);
  TORCH_CHECK(from.nbytes() >= to.nbytes() || !tensor.numel(), "lowtide: a result is smaller than it was recorded");
  forbids_access(to) = false;
  to.set_data_ptr_noswap(from.set_data_ptr(c10::DataPtr(nullptr, from.device())));
  to.set_nbytes(from.nbytes()), to.set_allocator(from.allocator()), to.set_resizable(from.resizable());
  from.set_nbytes(0);
}

struct Storages {
  std::string no_data, unwritten;  // what an access raises: to a pending storage, and to a guarded one
  std::shared_ptr<Clock> clock = std::make_shared<Clock>();
  std::vector<Entry> entries;
  std::unordered_map<StorageImpl*, int64_t> numbers, numbers_of_holders;
  std::unordered_map<StorageImpl*, Verdict> verdicts;  // they last for a call, and the rest for a segment
  bool trusts_all = false;
  Ints watched, newly_held;
  int64_t changed = NONE;
  size_t swept = 0;  // of the clock's deaths

  void forget_storages() {
    lift_guards();
    clock = std::make_shared<Clock>(), changed = NONE, swept = 0;
    entries.clear(), numbers.clear(), watched.clear(), newly_held.clear();
  }

  void judge(const at::Tensor& tensor, bool visible) {
    if (!is_plain(tensor)) return;
    verdicts.insert_or_assign(&storage_of(tensor), Verdict{tensor.storage().getWeakStorageImpl(), visible});
    if (int64_t number = find(tensor); number != NONE) entries[number].visible = visible;
  }

  // Trusts those that are surely private. Returns the places of the others.
  Ints vouch(const c10::List<at::Tensor>& tensors, int64_t holders) {
    Ints doubts;
    for (size_t at = 0; at < tensors.size(); ++at) {
      at::Tensor tensor = tensors.get(at);
      if (!is_plain(tensor)) continue;
      if (is_alone(tensor, 2 + holders)) judge(tensor, false);
      else doubts.push_back(at);
    }
    return doubts;
  }

  bool is_visible(const at::Tensor& tensor) {
    auto found = verdicts.find(&storage_of(tensor));
    return found != verdicts.end() ? found->second.visible : !trusts_all && !is_alone(tensor, 1);
  }

  int64_t add(const at::Tensor& tensor) {
    entries.push_back({tensor.storage().getWeakStorageImpl(), false, is_visible(tensor)});
    return numbers[&storage_of(tensor)] = entries.size() - 1;
  }

  // From now on a write to it is pending. Its bytes move to a storage that only plans know, so nobody sees stale ones.
  void guard(int64_t number, bool compare) {
    auto& entry = entries[number];
    if (!entry.held || entry.retired || entry.guarded) return;
    if (compare && has_changed(entry)) changed = number;
    entry.witness.reset();
    entry.guarded = entry.alias.storage();
    auto& own = *entry.guarded.unsafeGetStorageImpl();
    bool hollow = forbids_access(own);
    own.release_data_and_set_meta_custom_data_ptr_error_msg_(unwritten);  // it only forbids access
    auto holder = c10::make_intrusive<StorageImpl>(StorageImpl::use_byte_size_t(), own.nbytes(),
                                                   own.set_data_ptr(c10::DataPtr(nullptr, own.device())),
                                                   own.allocator(), own.resizable() && own.allocator());
    if (hollow) holder->release_data_and_set_meta_custom_data_ptr_error_msg_(no_data);
    numbers_of_holders[holder.get()] = number;
    entry.alias.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(holder));
  }

  void lift_guards() {
    for (auto [holder, number] : std::exchange(numbers_of_holders, {})) {
      auto& entry = entries[number];
      auto& own = *entry.guarded.unsafeGetStorageImpl();
      own.set_data_ptr_noswap(holder->set_data_ptr(c10::DataPtr(nullptr, own.device())));
      if (holder->allocator()) own.set_allocator(holder->allocator()), own.set_resizable(holder->resizable());
      forbids_access(own) = forbids_access(*holder);
      holder->release_data_and_set_meta_custom_data_ptr_error_msg_(no_data);
      entry.alias.unsafeGetTensorImpl()->set_storage_keep_dtype(std::exchange(entry.guarded, {}));
    }
  }

  // The same tensor in the storage that has its bytes.
  at::Tensor in_holder(const at::Tensor& tensor) {
    int64_t number = find(tensor);
    return number != NONE && entries[number].guarded ? alias_in(entries[number].alias.storage(), tensor) : tensor;
  }

  // The same tensor in the user's storage.
  at::Tensor in_owner(const at::Tensor& tensor) {
    auto found = numbers_of_holders.find(&storage_of(tensor));
    return alias_in(found == numbers_of_holders.end() ? tensor.storage() : entries[found->second].guarded, tensor);
  }

  // A tensor keeps its counter when it is given other data, and that counter then says nothing of this storage.
  static bool has_changed(const Entry& entry) {
    if (!entry.witness || entry.witness->counter.current_version() == entry.witness->version) return false;
    auto tensor = entry.witness->tensor.lock();
    return !tensor || tensor->unsafe_storage().unsafeGetStorageImpl() == entry.storage._unsafe_get_target();
  }

  int64_t first_changed() {
    auto found = std::ranges::find_if(entries, has_changed);
    return found == entries.end() ? changed : found - entries.begin();
  }

  // A pending storage knows its own number.
  int64_t number_of(StorageImpl& storage) {
    if (awaits_data(storage)) {
      auto* life = static_cast<Life*>(storage._mutable_data_ptr_no_checks().get_context());
      if (life->clock == clock && !entries[life->number].retired) return life->number;
    }
    auto found = numbers.find(&storage);
    return found == numbers.end() ? NONE : found->second;
  }

  int64_t find(const at::Tensor& tensor) { return is_plain(tensor) ? number_of(storage_of(tensor)) : NONE; }

  bool is_unusual(const at::Tensor& tensor) {
    int64_t number = find(tensor);
    if (number == NONE ? is_visible(tensor) : entries[number].visible) return true;
    return forbids_access(storage_of(tensor)) && (number == NONE || !(entries[number].pending || entries[number].held));
  }

  int64_t find_or_add(const at::Tensor& tensor) {
    int64_t number = number_of(storage_of(tensor));
    return number == NONE ? add(tensor) : number;
  }

  // For each tensor: its storage's number, the bytes that it spans, and whether it can leave memory for a while.
  Ints watch(const Tensors& tensors) {
    Ints facts;
    for (const auto& tensor : tensors) {
      if (!is_plain(tensor)) {
        facts.insert(facts.end(), {NONE, 0, 0});
        continue;
      }
      int64_t span = span_bytes(tensor);
      auto& storage = storage_of(tensor);
      watched.push_back(find_or_add(tensor));
      entries[watched.back()].size_bytes = std::max(entries[watched.back()].size_bytes, span);
      bool own = storage.resizable() && storage.allocator() && !entries[watched.back()].visible;
      own |= forbids_access(storage);
      facts.insert(facts.end(), {watched.back(), span, own && span == static_cast<int64_t>(storage.nbytes())});
    }
    return facts;
  }

  void note_deaths() {
    std::lock_guard guard(clock->lock);
    std::erase_if(watched, [&](int64_t number) {
      if (entries[number].is_dead()) clock->deaths.insert(clock->deaths.end(), {number, clock->position});
      return entries[number].held || entries[number].is_dead();
    });
  }

  // An operator uses it. A storage from outside is then kept, and its views count from this tensor's first element.
  // Returns the storage's number, that element's byte, and whether the tensor has the storage's base layout.
  std::tuple<int64_t, int64_t, bool> use(const at::Tensor& tensor) {
    int64_t number = find_or_add(tensor);
    auto& entry = entries[number];
    if (!entry.pending && !entry.held) {
      entry.held = true, entry.origin_bytes = tensor.storage_offset() * tensor.element_size();
      entry.base = layout_hash(tensor), entry.alias = alias_in(tensor.storage(), tensor);
      newly_held.push_back(number);
      if (const auto& counter = tensor.unsafeGetTensorImpl()->version_counter(); !tensor.is_inference()) {
        const auto& root = tensor.is_view() ? tensor._base() : static_cast<const at::TensorBase&>(tensor);
        entry.witness = {decltype(Witness::tensor)(root.getIntrusivePtr()), counter, counter.current_version()};
      }
    }
    if (!entry.pending) entry.size_bytes = std::max(entry.size_bytes, span_bytes(tensor));
    return {number, entry.origin_bytes, entry.base == layout_hash(tensor)};
  }

  at::Tensor sizes_bytes() {
    c10::impl::ExcludeDispatchKeyGuard unfollowed(DispatchKey::Fake);
    auto found = at::empty({static_cast<int64_t>(entries.size())}, at::TensorOptions(c10::kLong).device(c10::kCPU));
    std::ranges::transform(entries, found.mutable_data_ptr<int64_t>(), &Entry::size_bytes);
    return found;
  }

  // What is left of a dead pending storage is freed while the processor still has it cached, and serves the next one.
  void sweep() {
    std::lock_guard guard(clock->lock);
    for (; swept < clock->deaths.size(); swept += 2) {
      auto& entry = entries[clock->deaths[swept]];
      if (entry.pending && !entry.filled && entry.storage.expired()) entry.storage.reset();
    }
  }

  at::Tensor make(const NewTensor& what) {
    sweep();
    c10::DataPtr nothing(nullptr, new Life{clock, static_cast<int64_t>(entries.size())}, &Life::end, what.device);
    auto storage = c10::make_intrusive<StorageImpl>(StorageImpl::use_byte_size_t(), what.size_bytes, std::move(nothing),
                                                    nullptr, false);
    storage->release_data_and_set_meta_custom_data_ptr_error_msg_(no_data);
    auto tensor = tensor_on(std::move(storage), what.dtype, what.shape, what.stride, what.offset);
    if (what.conj || what.neg) tensor._set_conj(what.conj), tensor._set_neg(what.neg);
    auto& entry = entries.emplace_back(Entry{tensor.storage().getWeakStorageImpl(), true});
    entry.size_bytes = what.size_bytes, entry.base = layout_hash(tensor);
    return tensor;
  }

  // The storages that are neither dead nor kept for the plan.
  Ints alive() {
    Ints found;
    for (size_t number = 0; number < entries.size(); ++number) {
      const auto& entry = entries[number];
      if (!entry.held && !entry.retired && !(entry.pending ? entry.storage.expired() : entry.is_dead())) found.push_back(number);
    }
    return found;
  }

  // The storage's bytes, whole; an empty list if it has died.
  Tensors whole(int64_t number) {
    auto storage = entries.at(number).storage.lock();
    if (!storage) return {};
    int64_t size_bytes = storage->nbytes();
    return {tensor_on(std::move(storage), c10::kByte, {size_bytes}, {1}, 0)};
  }

  // If it is met again, it is a new storage from outside.
  void retire(const at::Tensor& tensor) {
    auto& entry = entries.at(find(tensor));
    entry.retired = true, entry.witness.reset(), entry.alias.reset();
    numbers.erase(&storage_of(tensor));
  }
};

}  // namespace
