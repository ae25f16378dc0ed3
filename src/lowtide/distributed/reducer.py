"""All that lowtide needs of DistributedDataParallel's private parts, so that an upgrade has one place to look.

DDP's reducer keeps buckets as large as all the gradients. A plan has buckets of its own, so the reducer is dropped
when a planned step trains, and a new one is built when plain DDP next asks for it. Neither move communicates.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from lowtide import private

PARTS = ("reducer", "logger")
"""The attributes that hold the reducer."""
FIRST_BUCKET_BYTES, BUCKET_BYTES = 2**20, 25 * 2**20


def replicas_in(state: Any) -> list[DistributedDataParallel]:
    modules = (part for item in state if isinstance(item, nn.Module) for part in item.modules())
    return list(dict.fromkeys(part for part in modules if isinstance(part, DistributedDataParallel)))


def store_of(group: Any) -> Any:
    return distributed.distributed_c10d._get_process_group_store(group)


def is_dropped(ddp: Any) -> bool:
    return isinstance(ddp.reducer, _Dropped)


def unsupported(ddp: Any) -> str | None:
    """Why a plan cannot stand in for this wrapper, and the way out."""
    hooked = not is_dropped(ddp) and ddp._get_ddp_logging_data().get("comm_hook")
    causes = {
        "Join (uneven inputs)": ddp._join_config.enable,
        "mixed_precision": ddp.mixed_precision is not None,
        "a communication hook": hooked or hasattr(ddp, "buffer_hook"),
        "delay_all_reduce_named_params": ddp._delay_all_reduce_params,
        "the Python reducer of torch.compile": ddp._use_python_reducer,
        "sparse embeddings": not is_dropped(ddp) and sparse_parameters(ddp),
        "an optimizer in backward": any(hasattr(p, "_in_backward_optimizers") for p in ddp._module_parameters),
    }
    found = next((cause for cause, present in causes.items() if present), None)
    return found and f"DistributedDataParallel with {found} cannot be planned. Wrap the model without it"


@dataclass
class Buckets:
    """How DDP groups gradients. The order of a sum over three ranks depends on a gradient's place in its bucket."""

    members: list[list[torch.Tensor]]
    """In the order in which they are sent."""
    final: bool
    """DDP regroups them once, in the order in which the first backward made the gradients."""

    def regroup(self, members: list[list[torch.Tensor]]) -> None:
        self.members, self.final = members, True


def buckets_of(ddp: Any) -> Buckets:
    if is_dropped(ddp):
        return ddp.reducer.buckets
    # With real tensors it would allocate the zeros.
    with private.without_modes(), private.usual_dispatch(), private.FakeTensorMode(allow_non_fake_inputs=True):
        members = [list(bucket.parameters()) for bucket in ddp.reducer._get_zeros_like_grad_buckets()]
    return Buckets(members, ddp._has_rebuilt_buckets or (ddp.find_unused_parameters and not ddp.static_graph))


def has_settled(ddp: Any) -> bool:
    """Whether every later backward may send the buckets that the next one does."""
    return ddp.process_group.size() < 3 or (is_dropped(ddp) and ddp.reducer.buckets.final)


def regrouped(ddp: Any, ready: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    """DDP's buckets for gradients that become ready in this order."""
    first_bytes = FIRST_BUCKET_BYTES if ddp.bucket_bytes_cap_default else ddp.bucket_bytes_cap
    limits, count = [first_bytes, ddp.bucket_bytes_cap], len(ready)
    groups, _ = distributed._compute_bucket_assignment_by_size(ready, limits, [False] * count, list(range(count)))
    return [[ready[at] for at in group] for group in groups]


def regroup_if_due(ddp: Any) -> None:
    """What plain DDP does before the forward that follows its first backward. It communicates."""
    if not is_dropped(ddp) and ddp.reducer._rebuild_buckets():
        ddp._has_rebuilt_buckets = True


def synced_parameters(ddp: Any) -> list[torch.Tensor]:
    """Those that needed a gradient when the model was wrapped."""
    if is_dropped(ddp):
        return ddp.reducer.parameters
    known = {id(parameter) for members in buckets_of(ddp).members for parameter in members}
    return [parameter for parameter in ddp.module.parameters() if id(parameter) in known]


def synced_buffers(ddp: Any) -> list[torch.Tensor]:
    """Those that the next forward broadcasts."""
    buffers = ddp.module.named_buffers() if ddp.will_sync_module_buffers() else ()
    return [buffer for name, buffer in buffers if name not in ddp.parameters_to_ignore]


def broadcast_buffers(ddp: Any) -> None:
    ddp._sync_buffers()


def sparse_parameters(ddp: Any) -> set[int]:
    """The ids of those that DDP expects sparse gradients for."""
    tables = (part for part in ddp.module.modules() if isinstance(part, nn.Embedding | nn.EmbeddingBag))
    return {id(parameter) for part in tables if part.sparse for parameter in part.parameters(recurse=False)}


def drop(ddp: Any) -> None:
    """Unless it has settings that a new one would lack."""
    if not is_dropped(ddp) and not unsupported(ddp):
        parameters, buckets = synced_parameters(ddp), buckets_of(ddp)
        ddp.reducer._remove_autograd_hooks()
        vars(ddp).update({name: _Dropped(ddp, name, parameters, buckets) for name in PARTS})


class _Dropped:
    """Stands where a part was. Any use of it brings the real one back."""

    def __init__(self, ddp: Any, name: str, parameters: list[torch.Tensor], buckets: Buckets) -> None:
        self._owner, self._name, self.parameters, self.buckets = weakref.ref(ddp), name, parameters, buckets

    def __getattr__(self, attribute: str) -> Any:
        ddp = None if attribute.startswith("__") else self._owner()
        if ddp is None:
            raise AttributeError(attribute)
        if getattr(ddp, self._name) is self:
            _rebuild(ddp, self.parameters)
        return getattr(getattr(ddp, self._name), attribute)


def _rebuild(ddp: Any, parameters: list[torch.Tensor]) -> None:
    """As DDP does after it is unpickled."""
    names = {id(parameter): name for name, parameter in ddp.module.named_parameters()}
    frozen = [parameter.requires_grad_() for parameter in parameters if not parameter.requires_grad]
    try:
        with private.without_modes(), torch.inference_mode(False), private.usual_dispatch(), torch.no_grad():
            labels = {at: names.get(id(parameter), "") for at, parameter in enumerate(parameters)}
            sparse = sparse_parameters(ddp)
            ddp._has_rebuilt_buckets = False
            ddp._ddp_init_helper(parameters, [id(each) in sparse for each in parameters], labels, ddp.static_graph)
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)
    if ddp.static_graph:
        ddp._static_graph_delay_allreduce_enqueued = False
        ddp.reducer._set_static_graph()
        ddp.logger._set_static_graph()
    elif ddp.find_unused_parameters:  # what a planned step accumulated under no_sync counts as used
        for at, parameter in enumerate(parameters):
            if parameter.grad is not None:
                ddp.reducer._autograd_hook(at)
