// What a storage and its reference counts say about who else can see its bytes. visibility.py has the rule.

#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/variable.h>

namespace {

using c10::StorageImpl;

StorageImpl& storage_of(const at::TensorBase& tensor) {
  return *tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

bool is_plain(const at::Tensor& tensor) {
  return tensor.layout() == c10::kStrided && !tensor.is_nested() && !tensor.is_quantized() && tensor.has_storage() &&
         !tensor.key_set().has(c10::DispatchKey::Python) && (tensor.is_cpu() || tensor.is_cuda());
}

// One of PyTorch's allocators made it. What `torch.load` reads is such, though it cannot be resized.
bool is_allocated(StorageImpl& storage) {
  const auto& data = storage._mutable_data_ptr_no_checks();
  return data.get() == data.get_context() || (storage.resizable() && storage.allocator() && data.device().is_cpu());
}

// It lies in an object of another library's, as after `from_numpy`, `frombuffer` and `from_dlpack`.
bool is_wrapped(StorageImpl& storage) {
  static const auto deleter = c10::InefficientStdFunctionContext::makeDataPtr(nullptr, {}, c10::kCPU).get_deleter();
  return storage._mutable_data_ptr_no_checks().get_deleter() == deleter;
}

enum Origin : int64_t { ALLOCATOR, FOREIGN, OTHER };  // as in tracker.py

Origin origin_of(const at::Tensor& tensor) {
  auto& storage = storage_of(tensor);
  return is_allocated(storage) ? ALLOCATOR : is_wrapped(storage) ? FOREIGN : OTHER;
}

template <class Impl>
size_t python_references(Impl& impl) {
  return impl.pyobj_slot()->load_pyobj() != nullptr;
}

// Only a tensor that Python has seen can have been exported.
bool has_other_holders(const at::TensorBase& tensor, size_t known) {
  if (!python_references(*tensor.unsafeGetTensorImpl()) || tensor.use_count() <= 1 + known) return false;
  return tensor.use_count() > 2 + known || !torch::autograd::impl::try_get_grad_accumulator(at::Tensor(tensor));
}

// Whether this tensor and its base are surely all that can reach its bytes. The caller knows of some references to it.
bool is_alone(const at::Tensor& tensor, size_t known) {
  auto& storage = storage_of(tensor);
  bool is_view = tensor.is_view();
  if (!is_allocated(storage) || tensor.storage().use_count() != 1 + is_view + python_references(storage)) return false;
  if (is_view && (&storage_of(tensor._base()) != &storage || has_other_holders(tensor._base(), 1))) return false;
  return !has_other_holders(tensor, known);
}

}  // namespace
