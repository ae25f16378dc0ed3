"""A `Trainer`'s evaluation. `preprocess_logits_for_metrics` runs in the plan, so its logits need never be whole."""

import sys
import warnings
from collections.abc import Callable, Mapping, Sized
from types import FrameType
from typing import Any

from torch import nn

from lowtide.capture.state import ModulesAndOptimizers
from lowtide.core import interrupts
from lowtide.core.budget import format_bytes
from lowtide.integrations.attachment import Attachment, evaluate_batch
from lowtide.integrations.forecast import longest_in
from lowtide.integrations.wrappers import wrap

_PREPROCESS = "preprocess_logits_for_metrics"
_WORTH_SAYING_BYTES = 16 * 2**20


def state_of(trainer: Any, model: nn.Module) -> ModulesAndOptimizers:
    """With any other model that the trainer has, such as a teacher."""
    others = [item for item in vars(trainer).values() if isinstance(item, nn.Module) and item is not model]
    others = [item for item in others if item is not trainer.model_wrapped and item is not trainer.model]
    return [model, *others, *([] if trainer.optimizer is None else [trainer.optimizer])]


def max_length_of(trainer: Any) -> int | None:
    return getattr(trainer.args, "max_length", None) or getattr(trainer.data_collator, "max_length", None)


class _Reduced(tuple[()]):
    """Stands for the logits between the prediction's step and the loop's call of the user's function."""


class Predictions:
    def __init__(self, trainer: Any, attachment: Attachment) -> None:
        self._trainer, self._attachment, self._reduced = trainer, attachment, list[Any]()

    def step(self, real: Callable[..., Any], /, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        reduces = getattr(trainer, _PREPROCESS) is not None and _is_own_loop(sys._getframe(2))
        if reduces:
            wrap(trainer, _PREPROCESS, self._preprocess)

        def prediction_step(inputs: Any, *_flags: Any) -> Any:
            result = interrupts.allowed(real, model, inputs, *args, **kwargs)
            if not reduces or result[1] is None:
                return result
            loss, logits, labels = result
            del result
            padded = trainer.accelerator.pad_across_processes
            labels = labels if labels is None else padded(labels, dim=1, pad_index=-100)
            logits = padded(logits, dim=1, pad_index=-100)
            self._reduced[:] = [interrupts.allowed(getattr(trainer, _PREPROCESS), logits, labels)]
            return loss, _Reduced(), labels

        flags = map(bool, (reduces, *args[:1], kwargs.get("prediction_loss_only")))
        return evaluate_batch(self._attachment, state_of(trainer, model), prediction_step, inputs, *flags)

    def _preprocess(self, real: Callable[..., Any], logits: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._reduced.pop() if isinstance(logits, _Reduced) else real(logits, *args, **kwargs)


def _is_own_loop(caller: FrameType) -> bool:
    """Any other caller may want the logits themselves."""
    return (caller.f_globals.get("__name__"), caller.f_code.co_name) == ("transformers.trainer", "evaluation_loop")


def warn_of_logits(trainer: Any, datasets: Any, taker: str, by_batch: bool) -> None:
    """The trainer pads a language model's logits to the longest sequence, and keeps them all."""
    settings, head = trainer.args, getattr(trainer.model, "get_output_embeddings", lambda: None)()
    spares = settings.prediction_loss_only or getattr(settings, "predict_with_generate", False)
    if spares or getattr(trainer, _PREPROCESS) is not None or not (classes := getattr(head, "out_features", 0)):
        return
    for dataset in datasets.values() if isinstance(datasets, Mapping) else [datasets]:
        rows = settings.eval_batch_size if by_batch else len(dataset) if isinstance(dataset, Sized) else None
        length = min(filter(None, (longest_in(dataset), max_length_of(trainer))), default=None)
        if rows and length and 4 * classes * rows * length < _WORTH_SAYING_BYTES:
            continue
        size = format_bytes(4 * classes * (rows * length if rows and length else 1000))
        size += f" for {rows:,} sequences of up to {length:,} tokens" if rows and length else " for each 1,000 tokens"
        warnings.warn(
            f"lowtide: {taker} gets all logits{' of a batch' * by_batch}, and those lie outside the budget: {size}, in "
            f"float32. Give the trainer a {_PREPROCESS}, such as `lambda logits, labels: logits.argmax(-1)`. It is "
            "planned, so the logits need never be whole.",
            stacklevel=1,
        )
        return
