"""A `Trainer`'s checkpoint after a refusal.

It sets the generators when it resumes: before it begins an epoch, or else after it has fetched an update's batches.
"""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lowtide.integrations.rescue import Rescue
from lowtide.integrations.wrappers import wrap


class TrainerRescue(Rescue):
    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._begins_epoch, self._is_stepping, self._counters = False, False, (0, 0.0)
        self._saved: tuple[int, str, bool] | None = None
        """The latest whole checkpoint: its step, its folder, and whether this run has written it."""
        wrap(trainer.callback_handler, "on_epoch_begin", self._epoch_begun)
        wrap(trainer.callback_handler, "on_pre_optimizer_step", self._stepping)
        wrap(trainer, "get_batch_samples", self._fetched)
        wrap(trainer, "_load_rng_state", self._resumed)
        wrap(trainer, "_save_checkpoint", self._checkpointed)

    @property
    def saves(self) -> bool:
        return self.trainer.args.save_strategy != "no"

    @property
    def has_stepped(self) -> bool:
        return self._is_stepping

    def _note(self) -> None:
        trainer = self.trainer
        self._is_stepping, self._counters = False, (trainer.state.num_input_tokens_seen, trainer.current_flos)
        self.note_boundary(trainer.state.global_step, trainer.model, trainer.args.gradient_accumulation_steps > 1)

    def _epoch_begun(self, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        control, self._begins_epoch = real(*args, **kwargs), True
        self._saved = self._saved if self.updates else None
        self._note()
        return control

    def _fetched(self, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        batches = real(*args, **kwargs)
        if not self._begins_epoch:
            self._note()
        self._begins_epoch = False
        return batches

    def _stepping(self, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._is_stepping = True
        return real(*args, **kwargs)

    def _resumed(self, real: Callable[..., Any], folder: str | None, /) -> None:
        real(folder)
        self._note()
        self._saved = (self.updates, str(folder), False) if folder else None

    def _checkpointed(self, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        real(*args, **kwargs)
        step = self.trainer.state.global_step
        self._saved = None if self.trainer.args.save_only_model else (step, str(self._folder(step)), True)

    def _folder(self, step: int) -> Path:
        return Path(self.trainer._get_output_dir(trial=self.trainer._trial), f"checkpoint-{step}")

    def save(self) -> str:
        trainer = self.trainer
        trainer.state.num_input_tokens_seen, trainer.current_flos = self._counters
        try:
            if self._saved and self._saved[0] == self.updates:
                _, folder, is_own = self._saved
                if is_own:  # an evaluation may have drawn since
                    trainer._save_rng_state(folder)
            else:
                folder = self._written()
        finally:
            trainer.accelerator.wait_for_everyone()  # a launcher ends all ranks when the first one does
        return f"They are saved: raise the budget, and go on with train(resume_from_checkpoint={folder!r})"

    def _written(self) -> str:
        trainer, settings, folder = self.trainer, self.trainer.args, self._folder(self.updates)
        only_model, is_new = settings.save_only_model, not folder.exists()
        try:
            settings.save_only_model = False
            trainer._save_checkpoint(trainer.model_wrapped, trainer._trial)
        except BaseException:
            if is_new:  # `resume_from_checkpoint=True` would take half a checkpoint for the latest
                shutil.rmtree(folder, ignore_errors=True)
            raise
        finally:
            settings.save_only_model = only_model
        trainer.callback_handler.on_save(settings, trainer.state, trainer.control)
        return str(folder)
