"""`lowtide.attach`: plans the steps of a framework's trainer. No framework is imported here."""

from typing import Any

from lowtide.integrations import huggingface, lightning
from lowtide.integrations.attachment import Attachment
from lowtide.planning.options import parse_options

_FRAMEWORKS = {
    "transformers": huggingface.attach,
    "lightning": lightning.attach,
    "pytorch_lightning": lightning.attach,
}


def attach(
    trainer: Any,
    budget: float | str | None = "auto",
    *,
    spill: bool | None = None,
    timeout: float = 30,
    exact: bool = True,
    static: bool = False,
) -> Attachment:
    """Make a trainer train within a budget, with the same weights, logs and checkpoints. Call it before training.

    `trainer` is transformers' `Trainer` or a subclass, such as TRL's, or Lightning's `Trainer`. The keywords are those
    of `lowtide.optimize`. `static` has no effect, since a trainer's own Python must run at every step.

    The budget covers forward, backward, clipping, the optimizer and evaluation. By default it is the memory that the
    process can have. A refusal in mid-run writes the trainer's own checkpoint. Attaching again replaces the options.
    """
    attachment = Attachment(parse_options(budget, spill, timeout, exact, static))
    packages = [kind.__module__.partition(".")[0] for kind in type(trainer).__mro__ if kind.__name__ == "Trainer"]
    if not packages or packages[-1] not in _FRAMEWORKS:
        raise TypeError(
            f"lowtide.attach takes a Trainer from transformers, TRL or Lightning, not {type(trainer).__name__}. "
            "For a loop of your own, as under Accelerate, use lowtide.optimize"
        )
    _FRAMEWORKS[packages[-1]](trainer, attachment)
    return attachment
