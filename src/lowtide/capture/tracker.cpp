// Follows a step with no Python for each operator, once each kind of kernel has been seen at these sizes.
//
// It sits on a dispatch key below autograd and autocast, and remembers what the Python handler has answered for a
// kernel with these layouts and arguments, on whichever storages and path. It decides nothing: what it has not seen goes
// to that handler. tracker.py has the same interface in Python, for a machine with no compiler.

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <pthread.h>
#include <torch/custom_class.h>
#include <torch/library.h>

#include <cfloat>
#include <unordered_map>

#include "frame.h"
#include "trail.h"
#include "views.h"

namespace at::autocast {
ScalarType get_autocast_dtype(DeviceType);  // its header declares every operator, which doubles the time to compile
}

namespace {

using c10::IValue;
using Modes = c10::impl::TorchDispatchModeTLS;
using Stack = torch::jit::Stack;

enum Handling : int64_t { KERNEL, NATIVE, COMPOSITE, PYTHON, AUTOCAST_KERNEL, LITERAL, DESCRIBED, LOOK };  // as in tracker.py

using Source = std::variant<std::monostate, size_t, NewTensor>;  // undefined, one of the operands, or new
using Result = std::variant<IValue, Source, std::vector<Source>>;
struct Kernel {
  Work work;
  Ints roles;  // of each operand
  std::vector<Result> results;
};

// As a rule a position has the kernel that it had last time, and that needs no hashing.
template <class Value>
struct Memo {
  std::unordered_map<std::string, Value> all;
  std::vector<const std::pair<const std::string, Value>*> latest;

  const Value* find(size_t node, const std::string& key) {
    if (latest.size() <= node) latest.resize(node + 1);
    if (!latest[node] || latest[node]->first != key) {
      auto found = all.find(key);
      latest[node] = found == all.end() ? nullptr : &*found;
    }
    return latest[node] ? &latest[node]->second : nullptr;
  }
};

struct Tracker;
thread_local Tracker* following = nullptr;

struct Tracker : torch::CustomClassHolder, Trail {
  std::shared_ptr<c10::impl::PyObject_TorchDispatchMode> handler;
  std::unordered_map<c10::OperatorHandle, int64_t> handlings[2];  // for the CPU, and for CUDA
  Memo<Kernel> kernels;
  int64_t autocast = 0;  // as it stood at the latest question
  bool is_described = false, is_usual = true, passes_subclasses = false;
  std::atomic<bool> signalled = false;

  Tensors operands, noted_data;
  Ints used;  // their codes
  std::string key;
  std::optional<Kernel> answered;
  int64_t calls = 0, wake = INT64_MAX, gpu = NONE, setting = 0;

  Tracker(std::string no_data, std::string unwritten) : Trail{{std::move(no_data), std::move(unwritten)}} {}
  ~Tracker() override { lift_guards(); }

  // The handler is the mode on top of the stack. It is taken off, since PyTorch picks other formulas under any mode.
  void enter(bool hears_of_views, bool has_subclasses) {
    handler = Modes::pop_stack();
    following = this, views_are_followed = hears_of_views, passes_subclasses = has_subclasses;
    c10::impl::tls_set_dispatch_key_included(KEY, true);
  }

  void leave() {
    c10::impl::tls_set_dispatch_key_included(KEY, false);
    following = nullptr, views_are_followed = false;
    handler.reset();
  }

  void clear() {
    forget_storages();
    wake = INT64_MAX, answered.reset();
  }

  template <class... T>
  void put(T... values) {
    char bytes[(sizeof values + ...)], *at = bytes;
    ((std::memcpy(at, &values, sizeof values), at += sizeof values), ...);
    key.append(bytes, sizeof bytes);
  }

  void put_switches() {
    using enum at::Float32Op;
    auto& all = at::globalContext();
    volatile double smallest = DBL_MIN;
    put(all.userEnabledMkldnn(), all.deterministicMkldnn(), all.userEnabledNNPACK(), all.userEnabledCuDNN(),
        all.benchmarkCuDNN(), all.deterministicCuDNN(), all.allowFP16AccumulationCuBLAS(),
        all.deterministicFillUninitializedMemory(), all.deterministicAlgorithms(),
        all.deterministicAlgorithmsWarnOnly(), all.allowFP16ReductionCuBLAS(), all.allowBF16ReductionCuBLAS(),
        all.userEnabledFlashSDP(), all.userEnabledMemEfficientSDP(), all.userEnabledMathSDP(),
        all.userEnabledCuDNNSDP(), all.linalgPreferredBackend(), at::get_num_threads(),
        c10::get_default_dtype_as_scalartype(), smallest / 2 == 0, c10::GradMode::is_enabled());
    for (auto backend : {at::Float32Backend::CUDA, at::Float32Backend::MKLDNN}) {
      for (auto op : {MATMUL, CONV, RNN}) put(static_cast<int8_t>(all.float32Precision(backend, op)));
    }
    if (gpu == NONE) return;
    auto* cuda = c10::impl::getDeviceGuardImpl(c10::kCUDA);
    put(all.blasPreferredBackend(), cuda->getDevice().index(),
        cuda->getStream({c10::kCUDA, static_cast<c10::DeviceIndex>(gpu)}).id());
  }

  // False for an argument that only the handler can judge.
  bool put_argument(const IValue& item) {
    if (item.isTensor()) return put_tensor(item.toTensor());
    if (item.isNone()) put('n');
    else if (item.isInt()) put('i', item.toInt());
    else if (item.isDouble()) put('f', item.toDouble());
    else if (item.isBool()) put('b', item.toBool());
    else if (item.isDevice()) put('d', item.toDevice().type(), item.toDevice().index());
    else if (item.isString()) put('s', item.toStringRef().size()), key += item.toStringRef();
    else if (item.isList())
      return put('l', item.toListRef().size()),
             std::ranges::all_of(item.toListRef(), [&](auto& part) { return put_argument(part); });
    else return false;
    return true;
  }

  bool put_tensor(const at::Tensor& tensor) {
    if (!tensor.defined()) return put('n'), true;
    if (!is_plain(tensor)) return false;
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
      put('w', tensor.scalar_type());
      key.append(static_cast<const char*>(tensor.const_data_ptr()), tensor.element_size());
      return true;
    }
    int64_t number = find_or_add(tensor);
    auto& entry = entries[number];
    size_t layout = layout_hash(tensor);
    if (!entry.pending && !entry.held && entry.seen_at != calls) {  // `use` will note the same
      entry.origin_bytes = tensor.storage_offset() * tensor.element_size(), entry.base = layout, entry.seen_at = calls;
    }
    used.push_back(number * ROLES + (entry.base == layout) * BASE);
    if (is_described) put(entry.pending, entry.base == layout);
    is_usual &= !entry.visible && (entry.pending || entry.held || !awaits_data(storage_of(tensor)));
    put('t', tensor.scalar_type(), tensor.device().index(), tensor.is_conj(), tensor.is_neg(),
        tensor.storage_offset() - entry.origin_bytes / tensor.element_size(), static_cast<int8_t>(tensor.dim()));
    for (auto part : {tensor.sizes(), tensor.strides()})
      key.append(reinterpret_cast<const char*>(part.data()), part.size() * sizeof(int64_t));
    operands.push_back(tensor);
    return true;
  }

  // As in at_once.py.
  bool is_at_hand(const IValue& item) {
    if (!item.isTensor()) return true;
    const auto& tensor = item.toTensor();
    if (!is_plain(tensor) || tensor.numel() != 1 || forbids_access(storage_of(tensor))) return false;
    int64_t number = find(tensor);
    bool stays = tensor.is_cpu() || tensor.scalar_type() == c10::kLong || tensor.scalar_type() == c10::kBool;
    return stays && (number == NONE || !entries[number].written_at);
  }

  // One bit for the CPU, and one for CUDA.
  static int64_t autocast_bits() {
    auto excluded = c10::impl::tls_local_dispatch_key_set().excluded_;
    return !excluded.has(DispatchKey::AutocastCPU) + 2 * !excluded.has(DispatchKey::AutocastCUDA);
  }

  void ask(const c10::OperatorHandle& op, Stack* stack) {
    autocast = autocast_bits();
    c10::impl::ExcludeDispatchKeyGuard above(
        c10::DispatchKeySet(c10::DispatchKeySet::FULL) ^
        (c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, DispatchKey::Python) |
         c10::DispatchKeySet(DispatchKey::Python)));
    c10::impl::ExcludeDispatchKeyGuard self(KEY);
    struct Pushed {
      explicit Pushed(decltype(handler) mode) { Modes::push_non_infra_mode_onto_stack(std::move(mode)); }
      ~Pushed() { Modes::pop_stack(); }
    } pushed(handler);
    handler->pyinterpreter()->dispatch(op, stack);
  }

  Stack ask(const char* name, Stack stack) {
    ask(c10::Dispatcher::singleton().findSchemaOrThrow(name, ""), &stack);
    return stack;
  }

  int64_t handling(const c10::OperatorHandle& op, bool cuda) {
    auto found = handlings[cuda].find(op);
    if (found != handlings[cuda].end()) return found->second;
    const auto& name = op.operator_name();
    return handlings[cuda][op] = ask("lowtide::handling", {name.name, name.overload_name, cuda})[0].toInt();
  }

  void dispatch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    if (signalled.load(std::memory_order_acquire) && signalled.exchange(false)) ask("lowtide::launch", {});
    // A DTensor's own dispatch comes first, and the operators on its local tensor are then followed. It works out
    // shapes on the meta device.
    if (passes_subclasses && (keys.has(DispatchKey::Python) || keys.has_backend(c10::BackendComponent::MetaBit)))
      return op.redispatchBoxed(keys & BELOW, stack);
    int64_t kind = handling(op, keys.has_backend(c10::BackendComponent::CUDABit));
    switch (kind) {
      case LITERAL:
        if (auto& made = stack->back().toTensor(); is_plain(made) && storage_of(made).resizable()) judge(made, false);
        [[fallthrough]];
      case NATIVE: {
        c10::impl::ExcludeDispatchKeyGuard self(KEY);
        return op.redispatchBoxed(keys & BELOW, stack);
      }
      case COMPOSITE:
        return op.redispatchBoxed(keys & BELOW, stack);
      case PYTHON:
        return note_deaths(), ask(op, stack);
      case LOOK:
        if (std::ranges::all_of(torch::jit::last(*stack, op.schema().arguments().size()),
                                [&](auto& item) { return is_at_hand(item); })) {
          c10::impl::ExcludeDispatchKeyGuard self(KEY);
          op.redispatchBoxed(keys & BELOW, stack);
          if (stack->back().isTensor()) judge(stack->back().toTensor(), false);
          return;
        }
    }
    // Gradients are watched last and dropped together, so one look as a rule tells whether any has gone.
    if (!watched.empty() && (entries[watched.back()].held || entries[watched.back()].is_dead())) note_deaths();
    size_t count = op.schema().arguments().size();
    key.clear(), used.clear(), operands.clear(), ++calls, is_described = kind == DESCRIBED, is_usual = true;
    put(&op.schema(), setting);
    put_switches();
    if (kind == AUTOCAST_KERNEL && autocast_bits()) {
      put('a', autocast_bits(), at::autocast::get_autocast_dtype(at::kCPU), at::autocast::get_autocast_dtype(at::kCUDA));
    }
    bool keyed = std::ranges::all_of(torch::jit::last(*stack, count), [&](auto& item) { return put_argument(item); });
    keyed &= is_usual;
    Tensors given = std::move(operands);
    if (!op.schema().returns().empty() && op.schema().is_mutable()) {  // which operand it returns
      for (const auto& tensor : given) put(place_of(tensor, given));
    }
    const Kernel* kernel = keyed ? kernels.find(clock->position, key) : nullptr;
    if (!kernel) return learn(op, stack, keyed ? key : "", given);
    for (size_t at = 0; at < given.size(); ++at) {
      if (!entries[used[at] / ROLES].pending) use(given[at]);
      used[at] |= kernel->roles[at];
    }
    if (!append(kernel->work, used)) note_deaths(), ask("lowtide::locate", {kernel->work.coefficients});
    torch::jit::drop(*stack, count);
    for (const auto& result : kernel->results) stack->push_back(replay(result, given));
    if (clock->position >= wake) ask("lowtide::launch", {});
  }

  static size_t place_of(const at::Tensor& tensor, const Tensors& given) {
    return std::ranges::find_if(given, [&](auto& operand) { return operand.is_same(tensor); }) - given.begin();
  }

  void learn(const c10::OperatorHandle& op, Stack* stack, std::string question, const Tensors& given) {
    note_deaths();
    answered.reset();
    auto segment = clock;
    ask(op, stack);
    if (!answered || answered->roles.size() != given.size() || question.empty() || clock != segment) return;
    Kernel kernel = *std::exchange(answered, {});
    auto source = [&](const at::Tensor& tensor) -> Source {
      if (!tensor.defined()) return {};
      if (size_t place = place_of(tensor, given); place < given.size()) return place;
      int64_t size_bytes = storage_of(tensor).nbytes();
      return NewTensor{tensor.sizes().vec(), tensor.strides().vec(), tensor.storage_offset(), size_bytes,
                       tensor.scalar_type(), tensor.device(),        tensor.is_conj(),        tensor.is_neg()};
    };
    for (const auto& item : torch::jit::last(*stack, op.schema().returns().size())) {
      if (item.isTensorList()) {
        std::vector<Source> list;
        for (const auto& part : item.toListRef()) list.push_back(source(part.toTensor()));
        kernel.results.emplace_back(std::in_place_index<2>, std::move(list));
      } else if (item.isTensor()) {
        kernel.results.emplace_back(std::in_place_index<1>, source(item.toTensor()));
      } else {
        kernel.results.emplace_back(std::in_place_index<0>, item);
      }
    }
    kernels.all.emplace(std::move(question), std::move(kernel));
  }

  IValue replay(const Result& result, const Tensors& given) {
    auto tensor = [&](const Source& source) {
      return source.index() == 2 ? make(std::get<2>(source))
             : source.index()    ? given[std::get<1>(source)]
                                 : at::Tensor();
    };
    if (result.index() < 2) return result.index() ? IValue(tensor(std::get<1>(result))) : std::get<0>(result);
    c10::List<at::Tensor> list;
    for (const auto& source : std::get<2>(result)) list.push_back(tensor(source));
    return list;
  }
};

void fallback(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  if (rehearsing) return std::exchange(rehearsing, nullptr)->take_arguments(op, stack);
  // A thread that inherits the step's dispatch keys, such as a process group's, is not followed.
  following ? following->dispatch(op, keys, stack) : op.redispatchBoxed(keys & BELOW, stack);
}

// False if another library has the key. To register all the same while this one loads would end the process.
bool take_key() {
  auto& dispatcher = c10::Dispatcher::singleton();
  if (dispatcher.hasBackendFallbackForDispatchKey(KEY) || !dispatcher.getAllOpNamesForDispatchKey(KEY).empty()) return false;
  auto* library = new torch::Library(torch::Library::IMPL, "_", KEY, "lowtide/capture/tracker.cpp", __LINE__);
  library->fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
  pass_views<&fallback>(*new torch::Library(torch::Library::IMPL, "aten", KEY, "lowtide/capture/views.h", 0));
  return true;
}

// Advances a Mersenne Twister (Matsumoto and Nishimura, 1998) by whole rounds, without tempering any output.
void twist(const at::Tensor& words, int64_t rounds) {
  constexpr int N = 624, M = 397;
  auto* wide = words.mutable_data_ptr<int64_t>();
  uint32_t state[N];
  std::copy_n(wide, N, state);
  auto mix = [](uint32_t one, uint32_t next) {
    return (((one & 0x80000000) | (next & 0x7fffffff)) >> 1) ^ (-(next & 1) & 0x9908b0df);
  };
  while (rounds--) {
    for (int at = 0; at < N - M; ++at) state[at] = state[at + M] ^ mix(state[at], state[at + 1]);
    for (int at = N - M; at < N - 1; ++at) state[at] = state[at + M - N] ^ mix(state[at], state[at + 1]);
    state[N - 1] = state[M - 1] ^ mix(state[N - 1], state[0]);
  }
  std::copy_n(state, N, wide);
}

}  // namespace

TORCH_LIBRARY(lowtide_native, library) {
  using Self = const c10::intrusive_ptr<Tracker>&;
  pthread_atfork(nullptr, nullptr, [] { following = nullptr; });  // a DataLoader's worker may start inside a step
  library.def("take_key", &take_key);
  define_frames(library);
  library.class_<Tracker>("Tracker")
      .def(torch::init<std::string, std::string>())
      .def("enter", &Tracker::enter)
      .def("leave", &Tracker::leave)
      .def("clear", &Tracker::clear)
      .def("forget_verdicts", [](Self self, bool trusts_all) { self->verdicts.clear(), self->trusts_all = trusts_all; })
      .def("vouch",
           [](Self self, c10::List<at::Tensor> tensors, int64_t holders) { return self->vouch(tensors, holders); })
      .def("are_plain", [](Self, const Tensors& tensors) { return std::ranges::all_of(tensors, is_plain); })
      .def("note_data",
           [](Self self, Tensors tensors) {
             for (auto& tensor : tensors) tensor = tensor.variable_data();
             self->noted_data = std::move(tensors);
           })
      .def("noted_data", [](Self self) { return self->noted_data; })
      .def("origins",
           [](Self, const Tensors& tensors) {
             Ints found(tensors.size());
             std::ranges::transform(tensors, found.begin(), origin_of);
             return found;
           })
      .def("judge",
           [](Self self, const Tensors& tensors, bool visible) {
             for (const auto& tensor : tensors) self->judge(tensor, visible);
           })
      .def("lift_guards", [](Self self) { self->lift_guards(); })
      .def("in_holder", [](Self self, const at::Tensor& tensor) { return self->in_holder(tensor); })
      .def("in_owner", [](Self self, const at::Tensor& tensor) { return self->in_owner(tensor); })
      .def("first_changed", [](Self self) { return self->first_changed(); })
      .def("written_at", [](Self self, int64_t number) { return self->entries.at(number).written_at; })
      .def("forget_version", [](Self self, int64_t number) { self->entries.at(number).witness.reset(); })
      .def("autocast_bits", [](Self self) { return self->autocast; })
      .def("watch", [](Self self, const Tensors& tensors) { return self->watch(tensors); })
      .def("use",
           [](Self self, const Tensors& tensors) {
             Ints facts;
             for (const auto& tensor : tensors) {
               auto [number, origin_bytes, is_base] = self->use(tensor);
               facts.insert(facts.end(), {number, origin_bytes, is_base, self->entries[number].pending});
             }
             return facts;
           })
      .def("unusual",
           [](Self self, const Tensors& tensors) {
             Ints places;
             for (size_t at = 0; at < tensors.size(); ++at) {
               if (self->is_unusual(tensors[at])) places.push_back(at);
             }
             return places;
           })
      .def("find", [](Self self, const at::Tensor& tensor) { return self->find(tensor); })
      .def("find_all",
           [](Self self, const Tensors& tensors) {
             Ints found(tensors.size());
             std::ranges::transform(tensors, found.begin(), [&](auto& tensor) { return self->find(tensor); });
             return found;
           })
      .def("layouts_key",
           [](Self, const Tensors& tensors) {
             std::unordered_map<StorageImpl*, size_t> firsts;
             std::vector<int32_t> words;
             auto add = [&](int64_t part) { words.insert(words.end(), {int32_t(part), int32_t(part >> 32)}); };
             for (size_t at = 0; at < tensors.size(); ++at) {
               const auto& tensor = tensors[at];
               size_t first = firsts.try_emplace(&storage_of(tensor), at).first->second;
               add(first), add(tensor.storage_offset() - tensors[first].storage_offset()), add(tensor.device().index());
               add(static_cast<int>(tensor.scalar_type()) * 8 + tensor.is_conj() * 4 + tensor.is_neg() * 2 + tensor.requires_grad());
               add(tensor.dim()), std::ranges::for_each(tensor.sizes(), add), std::ranges::for_each(tensor.strides(), add);
             }
             return Trail::taken(words);
           })
      .def("alive", [](Self self) { return self->alive(); })
      .def("whole", [](Self self, int64_t number) { return self->whole(number); })
      .def("tensor_on",
           [](Self, c10::Storage storage) {
             int64_t size_bytes = storage.nbytes();
             return tensor_on(std::move(storage), c10::kByte, {size_bytes}, {1}, 0);
           })
      .def("retire", [](Self self, const at::Tensor& tensor) { return self->retire(tensor); })
      .def("make",
           [](Self self, Ints shape, Ints stride, int64_t offset, int64_t size_bytes, c10::ScalarType dtype,
              c10::Device device) {
             return self->make({std::move(shape), std::move(stride), offset, size_bytes, dtype, device});
           })
      .def("status",
           [](Self self, const at::Tensor& tensor) {
             int64_t number = self->find(tensor);
             bool hollow = forbids_access(storage_of(tensor));
             if (number == NONE) return std::tuple(number, false, false, self->is_visible(tensor), hollow, int64_t{0});
             auto& entry = self->entries[number];
             if (entry.guarded) hollow = forbids_access(storage_of(entry.alias));
             return std::tuple(number, entry.pending, entry.held, entry.visible, hollow, entry.written_at);
           })
      .def("cursor", [](Self self) { return std::tuple(self->clock->position, std::ssize(self->entries)); })
      .def("start_at",
           [](Self self, int64_t root, int64_t declared_count, int64_t setting) {
             self->start_at(root, declared_count), self->setting = setting;
           })
      .def("append",
           [](Self self, const Ints& numbers, Ints operands, bool remember) {
             Work work;
             TORCH_CHECK(numbers.size() * sizeof(int64_t) == sizeof work);
             std::memcpy(&work, numbers.data(), sizeof work);
             bool is_known = self->append(work, operands);
             for (auto& code : operands) code &= ROLES - 1 - BASE;
             self->answered = remember ? std::optional(Kernel{work, std::move(operands), {}}) : std::nullopt;
             return is_known;
           })
      .def("flags_so_far", [](Self self) { return self->flags_so_far; })
      .def("take_trail", [](Self self) { return std::tuple(Trail::taken(self->codes), Trail::taken(self->rows)); })
      .def("sizes_bytes", [](Self self) { return self->sizes_bytes(); })
      .def("signal", [](Self self) { self->signalled = true; })
      .def("wake_at", [](Self self, int64_t position) { self->wake = position; })
      .def("follow_streams_of", [](Self self, int64_t gpu) { self->gpu = gpu; })
      .def("take_held",
           [](Self self) {
             Tensors aliases;
             for (int64_t number : self->newly_held) aliases.push_back(self->entries[number].alias);
             return std::tuple(std::exchange(self->newly_held, {}), aliases);
           })
      .def("deaths",
           [](Self self) {
             self->note_deaths();
             std::lock_guard guard(self->clock->lock);
             return self->clock->deaths;
           })
      .def("forget_sizes", [](Self self) { self->kernels = {}; })
      .def("forget_paths", [](Self self) { self->places = {}, self->latest_places = {}; })
      .def("fill",
           [](Self self, const at::Tensor& tensor, const at::Tensor& source) {
             if (int64_t number = self->find(tensor); number != NONE)
               self->numbers[&storage_of(tensor)] = number, self->entries[number].filled = true;
             move_bytes(tensor, source);
             self->judge(tensor, false);
           })
      .def("hollow_out",
           [](Self self, const at::Tensor& tensor) {
             auto& storage = storage_of(tensor);
             storage.set_data_ptr_noswap(c10::DataPtr(nullptr, storage.device()));
             storage.release_data_and_set_meta_custom_data_ptr_error_msg_(self->no_data);
           })
      .def("twist", [](Self, const at::Tensor& words, int64_t rounds) { twist(words, rounds); });
}
