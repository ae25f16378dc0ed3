"""transformers' `Trainer` and its subclasses.

Its loop is private, so a training step is planned in two parts under one budget: `training_step`, and the optimizer's
`step`. Clipping comes between them. It works in place, so it is planned as a third part only if gradients are at home.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from lowtide.capture import patches
from lowtide.capture.residence import count_at_home
from lowtide.capture.state import Declared
from lowtide.core import interrupts
from lowtide.core.errors import BudgetError
from lowtide.device import homes
from lowtide.integrations.attachment import Attachment, loop, present_runner, refuse_any, runner_for, train_batch
from lowtide.integrations.forecast import Lengths
from lowtide.integrations.huggingface.checkpoints import TrainerRescue
from lowtide.integrations.huggingface.predictions import Predictions, max_length_of, state_of, warn_of_logits
from lowtide.integrations.wrappers import wrap
from lowtide.runtime.execution import CallTerms


def attach(trainer: Any, attachment: Attachment) -> None:
    arguments = trainer.args
    refuse_any(
        {
            "DeepSpeed": arguments.deepspeed or trainer.is_deepspeed_enabled,
            "FSDP1": (arguments.fsdp or trainer.is_fsdp_enabled) and not trainer.accelerator.is_fsdp2,
            "torch_compile": arguments.torch_compile or trainer.accelerator.state.dynamo_plugin.backend != "NO",
            "DataParallel, which a Trainer uses when it sees several GPUs,": arguments.n_gpu > 1,
        }
    )
    rescue = TrainerRescue(trainer)
    wrap(trainer, "training_step", rescue.step, _training_step, rescue, attachment)
    wrap(trainer, "prediction_step", Predictions(trainer, attachment).step)
    # TRL's online trainers generate text in here, and score it.
    wrap(trainer, "_prepare_inputs", patches.unfollowed)
    wrap(trainer.accelerator, "clip_grad_norm_", _clip, attachment)
    wrap(trainer.callback_handler, "on_step_begin", _before_step)
    wrap(trainer, "train", _train, trainer, attachment, rescue)
    wrap(trainer, "evaluate", loop, attachment)
    wrap(trainer, "predict", _predict, trainer, attachment)


def _train(
    trainer: Any, attachment: Attachment, rescue: TrainerRescue, real: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if trainer.compute_metrics and (trainer.args.eval_strategy != "no" or trainer.args.eval_on_start):
        warn_of_logits(trainer, trainer.eval_dataset, "compute_metrics", trainer.args.batch_eval_metrics)
    return rescue.around(loop, attachment, real, *args, **kwargs)


def _before_step(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A checkpoint has read all the state that is at home."""
    homes.drop_pages()
    return real(*args, **kwargs)


def _clip(attachment: Attachment, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    def clip_gradients() -> Any:
        return interrupts.allowed(real, *args, **kwargs)

    runner = present_runner(attachment)
    if runner and homes.are_in_use() and count_at_home(Declared(runner.state)):
        return runner.call(clip_gradients, (), {}, CallTerms(continues=True))
    return real(*args, **kwargs)


def _predict(trainer: Any, attachment: Attachment, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    warn_of_logits(trainer, args[0] if args else kwargs.get("test_dataset"), "predict()", by_batch=False)
    return loop(attachment, real, *args, **kwargs)


def _training_step(
    rescue: TrainerRescue,
    attachment: Attachment,
    real: Callable[..., Any],
    /,
    model: nn.Module,
    *args: Any,
    **kwargs: Any,
) -> Any:
    trainer = rescue.trainer
    runner, settings = runner_for(attachment, state_of(trainer, model)), trainer.args
    if trainer.optimizer is not None:
        _plan_next_update(trainer.optimizer, partial(rescue.step, runner.call))
    batch, accumulates = args[0] if args else kwargs.get("inputs"), settings.gradient_accumulation_steps > 1
    lengths = Lengths(batch, trainer.train_dataset, max_length_of(trainer), accumulates)
    terms = CallTerms(in_lockstep=settings.include_num_input_tokens_seen not in ("no", False))
    try:
        return train_batch(attachment, partial(runner.call, real, (model, *args), kwargs), terms, lengths)
    except BudgetError as refusal:
        if settings.auto_find_batch_size:  # it knows the error by these words
            raise torch.OutOfMemoryError(f"The budget is out of memory. The cause: {refusal}") from refusal
        raise


def _plan_next_update(optimizer: Any, call: Callable[..., Any]) -> None:
    """The optimizer is itself again afterwards, so that it can be saved, or given to a scheduler."""
    own = vars(optimizer).get("step")
    own = getattr(own, "_lowtide_replaces", own)

    def step(*args: Any, **kwargs: Any) -> Any:
        vars(optimizer).pop("step")
        if own is not None:
            optimizer.step = own
        return call(optimizer.step, args, kwargs, CallTerms(continues=True))

    vars(step).update(getattr(own, "__dict__", {}), _lowtide_replaces=own)
    optimizer.step = step
