"""Lightning's `Trainer`. One call of its optimization loop is a whole step: forward, backward, clipping and update."""

from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from lowtide import private
from lowtide.capture import patches
from lowtide.core import interrupts
from lowtide.integrations.attachment import Attachment, refuse_any, runner_for, unplanned, wrap


def attach(trainer: Any, attachment: Attachment) -> None:
    strategies = {kind.__name__ for kind in type(trainer.strategy).__mro__}
    refuse_any(
        {
            "DeepSpeed": "DeepSpeedStrategy" in strategies,
            "FSDP": any("FSDP" in name for name in strategies),
            "ModelParallelStrategy (FSDP or tensor parallelism)": "ModelParallelStrategy" in strategies,
        }
    )
    epoch = trainer.fit_loop.epoch_loop
    for loop in (epoch.automatic_optimization, epoch.manual_optimization):
        wrap(loop, "run", _training_step, trainer, attachment)
    for loop in (trainer.fit_loop, epoch.val_loop):
        wrap(loop, "run", unplanned, attachment)
    if "DDPStrategy" in strategies:
        wrap(trainer.strategy, "pre_backward", _before_backward, trainer)
        wrap(trainer.strategy, "post_backward", _after_backward)


def _training_step(trainer: Any, attachment: Attachment, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    refuse_any({"a model from torch.compile": getattr(trainer.lightning_module, "_compiler_ctx", None)})

    def training_step(*args: Any, **kwargs: Any) -> Any:
        return interrupts.allowed(real, *args, **kwargs)

    return runner_for(attachment, [trainer.strategy.model, *trainer.optimizers]).call(training_step, args, kwargs)


def _before_backward(trainer: Any, real: Callable[..., Any], loss: Any) -> None:
    """Under manual optimization Lightning readies DDP's own reducer here, and a plan has buckets of its own."""
    model = trainer.strategy.model
    if not patches.current():
        real(loss)
    elif isinstance(model, DistributedDataParallel) and not trainer.lightning_module.automatic_optimization:
        getattr(model, private.AFTER_FORWARD)(loss)


def _after_backward(real: Callable[..., Any], loss: Any) -> None:
    """It only flushes DDP's own reducer."""
    if not patches.current():
        real(loss)
