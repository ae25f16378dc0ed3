"""All that lowtide needs of DistributedDataParallel's private parts, so that an upgrade has one place to look.

DDP's reducer keeps buckets as large as all the gradients. A plan has buckets of its own, so the reducer is dropped
when a planned step trains, and a new one is built when plain DDP next asks for it. Neither move communicates.
"""

import weakref
from typing import Any

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from lowtide.capture import private

PARTS = ("reducer", "logger")
"""The attributes that hold the reducer."""
SETTINGS = (
    *("require_backward_grad_sync", "require_forward_param_sync", "broadcast_buffers", "forward_sync_buffers"),
    *("find_unused_parameters", "static_graph", "process_group", "_join_config", "buffer_hook"),
)
"""The attributes that decide what a call communicates, and that may change."""
BEFORE_FORWARD, AFTER_FORWARD = "_pre_forward", "_post_forward"
"""The methods that do all of DDP's own work in a forward. Unlike `forward`, nobody holds on to them."""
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
        "an optimizer in backward": any(hasattr(p, "_in_backward_optimizers") for p in ddp._module_parameters),
    }
    found = next((cause for cause, present in causes.items() if present), None)
    return found and f"DistributedDataParallel with {found} cannot be planned. Wrap the model without it"


def synced_parameters(ddp: Any) -> list[torch.Tensor]:
    """Those that needed a gradient when the model was wrapped."""
    if is_dropped(ddp):
        return ddp.reducer.parameters
    with private.unrecorded(), private.FakeTensorMode(allow_non_fake_inputs=True):  # or it would allocate the zeros
        known = {id(p) for bucket in ddp.reducer._get_zeros_like_grad_buckets() for p in bucket.parameters()}
    return [parameter for parameter in ddp.module.parameters() if id(parameter) in known]


def synced_buffers(ddp: Any) -> list[torch.Tensor]:
    """Those that the next forward broadcasts."""
    buffers = ddp.module.named_buffers() if ddp.require_forward_param_sync and ddp.broadcast_buffers else ()
    return [buffer for name, buffer in buffers if name not in ddp.parameters_to_ignore]


def drop(ddp: Any) -> None:
    """Unless it has settings that a new one would lack."""
    if not is_dropped(ddp) and not unsupported(ddp):
        parameters = synced_parameters(ddp)
        ddp.reducer._remove_autograd_hooks()
        vars(ddp).update({name: _Dropped(ddp, name, parameters) for name in PARTS})


class _Dropped:
    """Stands where a part was. Any use of it brings the real one back."""

    def __init__(self, ddp: Any, name: str, parameters: list[torch.Tensor]) -> None:
        self._owner, self._name, self.parameters = weakref.ref(ddp), name, parameters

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
        with private.unrecorded(), torch.inference_mode(False), torch.no_grad():
            labels = {at: names.get(id(parameter), "") for at, parameter in enumerate(parameters)}
            ddp._ddp_init_helper(parameters, [False] * len(parameters), labels, ddp.static_graph)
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
