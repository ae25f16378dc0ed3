// The commonest views pass the tracker's dispatch key without boxing their arguments. They are most of a step's operators.

#pragma once

#include <ATen/ops/_reshape_alias_ops.h>
#include <ATen/ops/_unsafe_view_ops.h>
#include <ATen/ops/alias_ops.h>
#include <ATen/ops/as_strided_ops.h>
#include <ATen/ops/detach_ops.h>
#include <ATen/ops/expand_ops.h>
#include <ATen/ops/permute_ops.h>
#include <ATen/ops/select_ops.h>
#include <ATen/ops/slice_ops.h>
#include <ATen/ops/t_ops.h>
#include <ATen/ops/transpose_ops.h>
#include <ATen/ops/unsqueeze_ops.h>
#include <ATen/ops/view_ops.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace {

constexpr auto KEY = c10::DispatchKey::Fake;  // PyTorch reserves it for tensors with no data
constexpr c10::DispatchKeySet BELOW(c10::DispatchKeySet::FULL_AFTER, KEY);
using Fallback = c10::BoxedKernel::BoxedKernelFunction_withDispatchKeys;

thread_local bool views_are_followed = false;

template <Fallback* fallback, class Op, class Signature = typename Op::schema>
struct View;

template <Fallback* fallback, class Op, class... Arguments>
struct View<fallback, Op, at::Tensor(Arguments...)> {
  static at::Tensor call(c10::DispatchKeySet keys, Arguments... arguments) {
    if (views_are_followed) {
      static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name);
      torch::jit::Stack stack = c10::impl::boxArgs<Arguments...>(std::forward<Arguments>(arguments)...);
      fallback(op, keys, &stack);
      return stack.back().toTensor();
    }
    c10::impl::ExcludeDispatchKeyGuard unfollowed(KEY);
    return Op::redispatch(keys & BELOW, std::forward<Arguments>(arguments)...);
  }

  static void define(torch::Library& library) {
    std::string name = Op::name, overload = Op::overload_name;
    library.impl((overload.empty() ? name : name + "." + overload).c_str(), TORCH_FN(call));
  }
};

template <Fallback* fallback, class... Ops>
void define_views(torch::Library& library) {
  (View<fallback, Ops>::define(library), ...);
}

template <Fallback* fallback>
void pass_views(torch::Library& library) {
  using namespace at::_ops;
  define_views<fallback, alias, as_strided, detach, expand, permute, select_int, slice_Tensor, t, transpose_int,
               unsqueeze, view, _reshape_alias, _unsafe_view>(library);
}

}  // namespace
