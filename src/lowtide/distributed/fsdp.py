"""All that lowtide knows of `fully_shard`'s private parts. It never imports FSDP itself."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn

from lowtide import private

_PACKAGE = "torch.distributed.fsdp._fully_shard"
UNSHARD, AWAIT_UNSHARD, REDUCE, FINALIZE = "unshard", "wait_for_unshard", "foreach_reduce", "finalize_backward"
Group: TypeAlias = Any
Weight: TypeAlias = Any
State: TypeAlias = Any
"""A `FSDPParamGroup`, a `FSDPParam` and a `FSDPState`."""


def _module(name: str) -> Any:
    return sys.modules[f"{_PACKAGE}.{name}"]


def owners() -> tuple[Any, Any]:
    """Of the methods of a group, and of the function `REDUCE` as groups find it."""
    return _module("_fsdp_param_group").FSDPParamGroup, _module("_fsdp_param_group")


def states_in(modules: Iterable[nn.Module]) -> list[State]:
    """Outer ones first, if the modules are."""
    if f"{_PACKAGE}._fsdp_state" not in sys.modules:
        return []
    found = map(_module("_fsdp_state")._get_module_fsdp_state, modules)
    return list({id(state): state for state in found if state is not None}.values())


def groups_of(states: Sequence[State]) -> list[Group]:
    each = (getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group] for state in states)
    return [group for groups in each for group in groups if group is not None]


def weights_of(group: Group) -> list[Weight]:
    return group.fsdp_params


def mutable_parts(states: Sequence[State]) -> list[object]:
    """What a forward or a backward changes."""
    groups = groups_of(states)
    contexts = (context for state in states for context in (state._state_ctx, state._comm_ctx))
    return [*states, *contexts, *groups, *(weight for group in groups for weight in weights_of(group))]


def unsupported(states: Sequence[State]) -> str | None:
    """By name."""
    default = _module("_fsdp_collectives")
    for group in groups_of(states):
        weights, comms = weights_of(group), (type(group._all_gather_comm), type(group._reduce_scatter_comm))
        features = {
            "tensor parallelism (DTensor)": any(each.is_dtensor for each in weights),
            "FSDP's CPUOffloadPolicy": any(each.offload_to_cpu for each in weights),
            "FSDP with shards along another dimension than the first": any(w.fsdp_placement.dim for w in weights),
            "FSDP with a tensor subclass, such as float8": any(type(shard_of(w)) is not torch.Tensor for w in weights),
            "FSDP with a number for reshard_after_forward": group._use_post_forward_mesh,
            "FSDP with communication of your own": group._all_reduce_hook
            or comms != (default.DefaultAllGather, default.DefaultReduceScatter),
            "FSDP with no shards": not hasattr(group.mesh_info, "shard_process_group"),
        }
        if used := next((name for name, present in features.items() if present), None):
            return used
    return None


def process_groups(group: Group) -> tuple[Any, Any]:
    """Of the shards; and of the replicas, under hybrid sharding."""
    return group.mesh_info.shard_process_group, getattr(group.mesh_info, "replicate_process_group", None)


def ranks_of(group: Group) -> set[int]:
    return set(group.mesh_info.mesh.mesh.flatten().tolist())


def prepare(states: Sequence[State]) -> None:
    """As a first forward would, but with no collective. Each weight then has a parameter for its whole."""
    for state in states:
        state._lazy_init()
    for group in groups_of(states):
        group._to_sharded()
        for weight in weights_of(group):
            if not hasattr(weight, "_unsharded_param"):
                sizes, ranks = [shard_of(weight).numel()], process_groups(group)[0].size()
                with torch.inference_mode(False):
                    weight.init_all_gather_outputs(sizes, [dtype_of(weight)], ranks, weight.device)
                    weight.init_unsharded_param()
                weight.free_unsharded_param()


def is_between_passes(states: Sequence[State]) -> bool:
    """False in the middle of a forward or a backward, and while a gather that the user has begun is running."""
    groups = groups_of(states)
    return all(x._training_state.name == "IDLE" for x in states) and not any(g._all_gather_result for g in groups)


def shard_of(weight: Weight) -> torch.Tensor:
    """Flat, with the padding that makes all ranks' equally long."""
    return weight._sharded_param_data


def dtype_of(weight: Weight) -> torch.dtype:
    return weight.param_dtype or weight.orig_dtype


def whole_of(weight: Weight) -> nn.Parameter:
    return weight._unsharded_param


def waiting_gradients(states: Sequence[State]) -> list[torch.Tensor]:
    """Those that earlier backwards have not reduced."""
    groups = groups_of(states)
    own = (x for g in groups for w in weights_of(g) for x in (whole_of(w).grad, w.unsharded_accumulated_grad))
    return [each for each in (*own, *(group._partial_reduce_output for group in groups)) if each is not None]


def needs_gather(group: Group) -> bool:
    """In backward, autograd still has the weights that the forward used."""
    return not group.is_unsharded and group._training_state.name != "PRE_BACKWARD"


def show_wholes(group: Group) -> None:
    group._to_unsharded()


def show_shards(group: Group) -> None:
    group._to_sharded()


class Reduction(NamedTuple):
    """The arguments of `REDUCE`."""

    weights: list[Weight]
    gradients: list[torch.Tensor]
    shards_group: Any
    shards_stream: Any
    comm: Any
    dtype: torch.dtype
    reduce_dtype: torch.dtype | None
    device: torch.device
    divisor: float | None
    replicas_group: Any
    replicas_stream: Any
    reduces_replicas: bool
    partial: torch.Tensor | None
    hook: Any
    forces_sum: bool = False

    def factors(self) -> tuple[float | None, float | None, Any, Any]:
        """What to divide by before and after, and the operations of the reduce-scatter and the all-reduce."""
        groups, dtype = (self.shards_group, self.replicas_group), self.reduce_dtype or self.gradients[0].dtype
        choose = _module("_fsdp_collectives")._get_gradient_divide_factors
        return choose(*groups, dtype, self.device.type, self.divisor, self.forces_sum)

    def result(self, partial: torch.Tensor | None) -> tuple[Any, ...]:
        """What `REDUCE` returns, with no events or buffers to keep."""
        count = len(_module("_fsdp_collectives").foreach_reduce.__annotations__["return"].__args__)
        return *[None] * (count - 1), partial


def forget_events(states: Sequence[State]) -> None:
    """A stand-in's reductions have left none to wait for."""
    for state in states:
        getattr(state._comm_ctx, "_last_post_reduce_events", {}).clear()


def add_gradient(weight: Weight, flat: torch.Tensor, start: int) -> None:
    parameter, local = weight.sharded_param, flat[start : start + weight.sharded_size.numel()].view(weight.sharded_size)
    if parameter.grad is None:
        parameter.grad = weight.to_sharded_dtensor(local)
    else:
        private.local_of(parameter.grad).add_(local)
    for hook in (getattr(parameter, "_post_accumulate_grad_hooks", None) or {}).values():
        hook(parameter)
