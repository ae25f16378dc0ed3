"""transformers' `Trainer` and its subclasses.

Its loop is private, so a training step is planned in two parts under one budget: `training_step`, and the optimizer's
`step`. Clipping comes between them, works in place, and needs one number for each parameter.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lowtide.capture import patches
from lowtide.core.errors import BudgetError
from lowtide.integrations.attachment import Attachment, refuse_any, runner_for, unplanned, wrap
from lowtide.runtime.runner import Runner


def attach(trainer: Any, attachment: Attachment) -> None:
    arguments = trainer.args
    refuse_any(
        {
            "DeepSpeed": arguments.deepspeed or trainer.is_deepspeed_enabled,
            "FSDP": arguments.fsdp or trainer.is_fsdp_enabled,
            "torch_compile": arguments.torch_compile or trainer.accelerator.state.dynamo_plugin.backend != "NO",
            "DataParallel, which a Trainer uses when it sees several GPUs,": arguments.n_gpu > 1,
        }
    )
    wrap(trainer, "training_step", _training_step, trainer, attachment)
    # TRL's online trainers generate text in here, and every token would be a read on a new path.
    wrap(trainer, "_prepare_inputs", patches.unfollowed)
    for name in ("train", "evaluate", "predict"):
        wrap(trainer, name, unplanned, attachment)


def _training_step(
    trainer: Any, attachment: Attachment, real: Callable[..., Any], /, model: nn.Module, *args: Any, **kwargs: Any
) -> Any:
    others = [item for item in vars(trainer).values() if isinstance(item, nn.Module) and item is not model]
    others = [item for item in others if not any(item is part for part in model.modules())]  # such as a teacher
    optimizers = [] if trainer.optimizer is None else [trainer.optimizer]
    runner = runner_for(attachment, [model, *others, *optimizers])
    for optimizer in optimizers:
        _plan_next_update(optimizer, runner)
    try:
        return runner.call(real, (model, *args), kwargs)
    except BudgetError as refusal:
        if trainer.args.auto_find_batch_size:  # it knows the error by these words
            raise torch.OutOfMemoryError(f"The budget is out of memory. The cause: {refusal}") from refusal
        if steps := trainer.state.global_step:
            done = f"The model has had {steps} updates: go on from a checkpoint, or load it again to start over"
            refusal.args = f"{str(refusal).rstrip('.')}. {done}", refusal.minimum_bytes
        raise


def _plan_next_update(optimizer: Any, runner: Runner) -> None:
    """The optimizer is itself again afterwards, so that it can be saved, or given to a scheduler."""
    own = vars(optimizer).get("step")
    own = getattr(own, "_lowtide_replaces", own)

    def step(*args: Any, **kwargs: Any) -> Any:
        vars(optimizer).pop("step")
        if own is not None:
            optimizer.step = own
        return runner.call(optimizer.step, args, kwargs, continues=True)

    vars(step).update(getattr(own, "__dict__", {}), _lowtide_replaces=own)
    optimizer.step = step
