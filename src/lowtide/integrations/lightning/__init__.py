"""Lightning's `Trainer`. One call of its optimization loop is a whole step: forward, backward, clipping and update."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from lowtide import private
from lowtide.capture import patches
from lowtide.core import interrupts
from lowtide.integrations.attachment import Attachment, evaluate_batch, loop, refuse_any, runner_for, train_batch
from lowtide.integrations.forecast import Lengths
from lowtide.integrations.lightning.checkpoints import LightningRescue
from lowtide.integrations.wrappers import wrap
from lowtide.runtime.execution import CallTerms


def attach(trainer: Any, attachment: Attachment) -> None:
    strategies = {kind.__name__ for kind in type(trainer.strategy).__mro__}
    refuse_any(
        {
            "DeepSpeed": "DeepSpeedStrategy" in strategies,
            "FSDP1 (FSDPStrategy)": "FSDPStrategy" in strategies,
        }
    )
    epoch, rescue = trainer.fit_loop.epoch_loop, LightningRescue(trainer)
    for each in (epoch.automatic_optimization, epoch.manual_optimization):
        wrap(each, "run", rescue.step, _training_step, trainer, attachment)
    wrap(trainer.fit_loop, "run", rescue.around, loop, attachment)
    for each in (epoch.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        wrap(each, "run", loop, attachment)
    for name in ("validation_step", "test_step", "predict_step"):
        wrap(trainer.strategy, name, _evaluation_step, trainer, attachment)
    if "DDPStrategy" in strategies:
        wrap(trainer.strategy, "pre_backward", _before_backward, trainer)
        wrap(trainer.strategy, "post_backward", _after_backward)


def _training_step(trainer: Any, attachment: Attachment, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    refuse_any({"a model from torch.compile": getattr(trainer.lightning_module, "_compiler_ctx", None)})

    def training_step(*args: Any, **kwargs: Any) -> Any:
        return interrupts.allowed(real, *args, **kwargs)

    runner, loader = runner_for(attachment, [trainer.strategy.model, *trainer.optimizers]), trainer.train_dataloader
    max_length = getattr(getattr(loader, "collate_fn", None), "max_length", None)
    batch = next(iter(args[-1].values()), None)
    lengths = Lengths(batch, getattr(loader, "dataset", None), max_length, trainer.accumulate_grad_batches > 1)
    # Its ranks ask each other before every batch whether one has had a signal.
    return train_batch(
        attachment, partial(runner.call, training_step, args, kwargs), CallTerms(in_lockstep=True), lengths
    )


def _evaluation_step(trainer: Any, attachment: Attachment, real: Callable[..., Any], /, *args: Any) -> Any:
    def step(*args: Any) -> Any:
        return interrupts.allowed(real, *args)

    step.__name__ = real.__name__ + "".join(f" {loader}" for loader in args[2:])
    return evaluate_batch(attachment, [trainer.strategy.model, *trainer.optimizers], step, *args)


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
