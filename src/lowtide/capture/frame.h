// Runs a program's table of instructions, with no Python and without the GIL. runtime/frames.py is its interface.
//
// It runs plain kernels, and stops at any other instruction. For those it only hands out operands and takes results.

#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/custom_class.h>

#include <deque>
#include <map>

#include "storages.h"

namespace {

struct Layout {
  c10::ScalarType dtype;
  bool conj, neg;
  int64_t offset;
  Ints shape, stride;
};

// One kernel with its arguments, at one call's sizes.
struct Launch {
  struct Hole {
    size_t argument;
    int64_t item, operand;  // `item` is the place in a list
  };
  std::vector<const Layout*> operands, results;  // of the new tensors
  Ints slots;                                    // for each thing that it returns: the place among those, or NONE
  std::optional<c10::OperatorHandle> op;
  torch::jit::Stack arguments;
  std::vector<Hole> holes;
};

struct Launches : torch::CustomClassHolder {
  std::deque<Launch> all;
  std::map<Ints, Layout> known;  // equal layouts are one object

  // Each layout is its type, two flags, its offset, its rank, its sizes and its strides.
  void add(const Ints& layouts, int64_t operand_count, Ints slots) {
    auto& launch = all.emplace_back();
    launch.slots = std::move(slots);
    for (auto at = layouts.begin(); at != layouts.end(); at += 5 + 2 * at[4]) {
      auto strides = at + 5 + at[4], end = strides + at[4];
      Layout layout{static_cast<c10::ScalarType>(at[0]), !!at[1], !!at[2], at[3], Ints(at + 5, strides), Ints(strides, end)};
      auto& list = std::ssize(launch.operands) < operand_count ? launch.operands : launch.results;
      list.push_back(&known.try_emplace(Ints(at, end), std::move(layout)).first->second);
    }
  }

  // Takes the arguments of the latest as PyTorch has parsed them. A tensor's offset says which operand it stands for.
  void take_arguments(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    auto& launch = all.back();
    launch.op = op, launch.arguments = torch::jit::pop(*stack, op.schema().arguments().size());
    auto note = [&](const c10::IValue& item, size_t argument, int64_t place) {
      if (item.isTensor() && item.toTensor().defined() && !item.toTensor().unsafeGetTensorImpl()->is_wrapped_number())
        launch.holes.push_back({argument, place, item.toTensor().storage_offset()});
    };
    for (size_t at = 0; at < launch.arguments.size(); ++at) {
      note(launch.arguments[at], at, NONE);
      for (size_t place = 0; launch.arguments[at].isList() && place < launch.arguments[at].toListRef().size(); ++place)
        note(launch.arguments[at].toListRef()[place], at, place);
    }
    for (auto [argument, item, _] : launch.holes) {
      if (item == NONE) launch.arguments[argument] = {};  // so that no launch counts references to it
    }
    stack->resize(stack->size() + op.schema().returns().size());
  }
};

// While this is set, the thread's next operator is not run: it gives its arguments to these launches.
thread_local Launches* rehearsing = nullptr;

struct Frame : torch::CustomClassHolder {
  enum Mode : int32_t { IN_PYTHON, NATIVE, CONFORMED };  // as in table.py
  struct Row {
    int32_t needs, mode, operands, results, frees, script;  // the next row has the ends
  };
  struct Variable {
    at::Tensor tensor;
    int64_t origin_bytes = 0;
    const Layout* made = nullptr;  // its layout as the step knows it, if a kernel here has made it
  };

  c10::intrusive_ptr<Launches> launches;
  Tensors columns;
  const Row* rows;
  const int32_t *operand_list, *result_list, *free_list, *launch_list;
  const int64_t* scripts;
  void (*arm)(const int64_t*);
  std::vector<Variable> variables;
  torch::jit::Stack stack;
  int64_t next = 0;

  Frame(c10::intrusive_ptr<Launches> known, Tensors table, int64_t variable_count, int64_t arm_address)
      : launches(std::move(known)), columns(std::move(table)), variables(variable_count) {
    auto column = [&](int at) { return static_cast<const int32_t*>(columns[at].const_data_ptr()); };
    rows = reinterpret_cast<const Row*>(column(0)), scripts = reinterpret_cast<const int64_t*>(column(5));
    operand_list = column(1), result_list = column(2), free_list = column(3), launch_list = column(4);
    arm = reinterpret_cast<decltype(arm)>(arm_address);
  }

  static bool has_layout(const Variable& variable, const Layout& layout) {
    if (variable.made) return variable.made == &layout;
    const auto& tensor = variable.tensor;
    return tensor.scalar_type() == layout.dtype && tensor.is_conj() == layout.conj && tensor.is_neg() == layout.neg &&
           (tensor.storage_offset() - layout.offset) * tensor.element_size() == variable.origin_bytes &&
           tensor.sizes() == layout.shape && tensor.strides() == layout.stride;
  }

  // A tensor that nothing else refers to takes another layout faster than a view is made.
  static bool can_change_to(const Variable& variable, const Layout& layout) {
    const auto* own = variable.made;
    return own && own->dtype == layout.dtype && own->conj == layout.conj && own->neg == layout.neg &&
           variable.tensor.use_count() == 1 && !python_references(*variable.tensor.unsafeGetTensorImpl());
  }

  static at::Tensor view(c10::Storage storage, const Layout& layout, int64_t origin_bytes) {
    int64_t offset = layout.offset + origin_bytes / static_cast<int64_t>(c10::elementSize(layout.dtype));
    auto tensor = tensor_on(std::move(storage), layout.dtype, layout.shape, layout.stride, offset);
    if (layout.conj || layout.neg) tensor._set_conj(layout.conj), tensor._set_neg(layout.neg);
    return tensor;
  }

  at::Tensor operand(int64_t at, size_t place) {
    auto& variable = variables[operand_list[rows[at].operands + place]];
    const auto& layout = *launches->all[launch_list[at]].operands[place];
    if (!variable.tensor.defined() || has_layout(variable, layout)) return variable.tensor;
    if (!can_change_to(variable, layout)) return view(variable.tensor.storage(), layout, variable.origin_bytes);
    variable.tensor.unsafeGetTensorImpl()->set_sizes_and_strides(layout.shape, layout.stride, layout.offset);
    variable.made = &layout;
    return variable.tensor;
  }

  Tensors operands(int64_t at) {
    Tensors found(launches->all[launch_list[at]].operands.size());
    for (size_t place = 0; place < found.size(); ++place) found[place] = operand(at, place);
    return found;
  }

  // As `ir.tensors.conformed`.
  at::Tensor conformed(const at::Tensor& tensor, const Layout& layout) {
    TORCH_CHECK(tensor.sizes() == layout.shape && tensor.scalar_type() == layout.dtype, "lowtide: a kernel returned ",
                tensor.scalar_type(), tensor.sizes(), ", where PyTorch had said it would return ", layout.dtype,
                c10::IntArrayRef(layout.shape));
    bool is_alike = tensor.storage_offset() == layout.offset && tensor.is_conj() == layout.conj &&
                    tensor.is_neg() == layout.neg;
    int64_t count = layout.offset + (tensor.numel() > 0);
    for (size_t dim = 0; tensor.numel() && dim < layout.shape.size(); ++dim) {
      is_alike &= layout.shape[dim] == 1 || tensor.stride(dim) == layout.stride[dim];
      count += (layout.shape[dim] - 1) * layout.stride[dim];
    }
    if (is_alike && static_cast<int64_t>(storage_of(tensor).nbytes()) <= count * tensor.element_size()) return tensor;
    return view(at::empty({count}, tensor.options()).storage(), layout, 0).copy_(tensor);
  }

  void put(int64_t at, int64_t slot, at::Tensor tensor) {
    const auto& layout = *launches->all[launch_list[at]].results[slot];
    if (rows[at].mode == CONFORMED && tensor.defined()) tensor = conformed(tensor, layout);
    variables[result_list[rows[at].results + slot]] = {std::move(tensor), 0, &layout};
  }

  void free_after(int64_t at) {
    for (int32_t place = rows[at].frees; place < rows[at + 1].frees; ++place) variables[free_list[place]] = {};
  }

  void launch(int64_t at) {
    const auto& own = launches->all[launch_list[at]];
    stack = own.arguments;
    for (auto [argument, item, place] : own.holes) {
      if (item == NONE) {
        stack[argument] = operand(at, place);
        continue;
      }
      if (stack[argument].isSameIdentity(own.arguments[argument])) stack[argument] = stack[argument].toList().copy();
      stack[argument].toList().set(item, operand(at, place));
    }
    bool is_armed = arm && rows[at].script != NONE;
    if (is_armed) arm(scripts + 3 * rows[at].script);
    own.op->callBoxed(stack);
    if (is_armed) arm(nullptr);
    size_t returned = 0;
    auto keep = [&](c10::IValue item) {
      if (returned < own.slots.size() && own.slots[returned] != NONE)
        put(at, own.slots[returned], item.isTensor() ? std::move(item).toTensor() : at::Tensor());
      ++returned;
    };
    for (auto& item : stack) item.isList() ? (void)std::ranges::for_each(item.toListRef(), keep) : keep(std::move(item));
    stack.clear();
  }

  // From this instruction on, as far as this many issued nodes allow. Returns the first that it has not run.
  int64_t run(int64_t first, int64_t issued) {
    for (next = first; rows[next].mode != IN_PYTHON && rows[next].needs <= issued; ++next) launch(next), free_after(next);
    return next;
  }
};

void define_frames(torch::Library& library) {
  using Known = const c10::intrusive_ptr<Launches>&;
  using Self = const c10::intrusive_ptr<Frame>&;
  library.class_<Launches>("Launches")
      .def(torch::init<>())
      .def("add", [](Known self, const Ints& layouts, int64_t count, Ints slots) { self->add(layouts, count, slots); })
      .def("rehearse", [](Known self, bool is_on) { rehearsing = is_on ? self.get() : nullptr; })
      .def("number_of", [](Known, c10::ScalarType dtype) { return static_cast<int64_t>(dtype); });
  library.class_<Frame>("Frame")
      .def(torch::init<c10::intrusive_ptr<Launches>, Tensors, int64_t, int64_t>())
      .def("run", &Frame::run)
      .def("stopped_at", [](Self self) { return self->next; })
      .def("operands", &Frame::operands)
      .def("finish",
           [](Self self, int64_t at, const c10::List<std::optional<at::Tensor>>& made) {
             for (size_t slot = 0; slot < made.size(); ++slot) self->put(at, slot, made.get(slot).value_or(at::Tensor()));
             self->free_after(at);
           })
      .def("assign",
           [](Self self, const Ints& variables, const Tensors& tensors, bool from_outside) {
             for (size_t at = 0; at < variables.size(); ++at) {
               int64_t origin_bytes = from_outside * tensors[at].storage_offset() * tensors[at].element_size();
               self->variables[variables[at]] = {tensors[at], origin_bytes};
             }
           })
      .def("tensors",
           [](Self self, const Ints& variables) {
             Tensors found;
             for (int64_t variable : variables) found.push_back(self->variables[variable].tensor);
             return found;
           })
      .def("clear", [](Self self) { self->variables.clear(), self->stack.clear(); });
}

}  // namespace
