"""Lightning's checkpoint after a refusal.

Lightning stores neither the generators nor its place in an epoch, and would begin the epoch's data again. So this
checkpoint has both among the fit loop's state, and a trainer that lowtide is attached to resumes from them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import distributed

from lowtide.integrations.boundary import Generators, generator_states, set_generators
from lowtide.integrations.rescue import Rescue
from lowtide.integrations.wrappers import wrap

_KEY = "lowtide_generators"
_SAMPLER_DEPTH = 5
"""Under DDP, Lightning wraps a sampler in one of its own, with a dataset between the two."""


class LightningRescue(Rescue):
    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._progress: dict[str, Any] = {}
        self._epoch: list[Generators] = []
        """Before the epoch's iterator was made, and before its first batch. A sampler may draw at either."""
        self._loaded: list[list[Generators]] = []
        """By rank: those two, and the boundary's."""
        fit, epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        wrap(fit, "_load_combined_loader_states", self._before_first_iterator)
        wrap(fit, "on_load_checkpoint", self._load)
        wrap(epoch, "on_run_start", self._begin_epoch)
        wrap(epoch, "advance", self._advance)

    @property
    def saves(self) -> bool:
        return any(getattr(each, "save_top_k", 1) or each.save_last for each in self.trainer.checkpoint_callbacks)

    @property
    def has_stepped(self) -> bool:
        return self.trainer.global_step > self.updates

    @property
    def own_generators(self) -> list[torch.Generator]:
        """Those of the loaders, and of their samplers."""
        parts, found = list(self.trainer.fit_loop._combined_loader.flattened), []
        for _ in range(_SAMPLER_DEPTH):
            found += [getattr(part, "generator", None) for part in parts]
            inner = (
                getattr(part, name, None)
                for part in parts
                for name in ("sampler", "batch_sampler", "dataset", "_sampler")
            )
            parts = [part for part in inner if part is not None]
        return [each for each in found if isinstance(each, torch.Generator)]

    def _before_first_iterator(self, real: Callable[..., Any], /) -> None:
        real()
        self._epoch = [generator_states(self.own_generators)]

    def _load(self, real: Callable[..., Any], state: dict[str, Any], /) -> None:
        real(state)
        self._loaded = state.get(_KEY, [])

    def _begin_epoch(self, real: Callable[..., Any], fetcher: Any, /) -> None:
        trainer, fit, loaded, self._loaded = self.trainer, self.trainer.fit_loop, self._loaded, []
        self._progress = {}
        if len(loaded) != trainer.world_size:
            is_made_here = (
                trainer.current_epoch > 0 and not fit.epoch_loop.restarting and not getattr(fit, "is_resuming", False)
            )
            before = generator_states(self.own_generators) if is_made_here else self._epoch[0]
            real(fetcher)
            self._epoch = [before, generator_states(self.own_generators)]
            return
        *self._epoch, boundary = loaded[trainer.global_rank]
        if not fit._combined_loader._state_dicts():  # a loader with a state of its own knows its place
            set_generators(self._epoch[0], self.own_generators)
            iter(fetcher)
            set_generators(self._epoch[1], self.own_generators)
            for _ in range(fit.epoch_loop.batch_progress.current.ready):
                next(fetcher)
            fetcher.fetched -= fit.epoch_loop.batch_progress.current.ready  # Lightning adds them itself
        real(fetcher)
        set_generators(boundary, self.own_generators)

    def _advance(self, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        trainer, module = self.trainer, self.trainer.lightning_module
        if self.has_stepped or not self._progress:
            may_accumulate = trainer.accumulate_grad_batches > 1 or not module.automatic_optimization
            self.note_boundary(trainer.global_step, module, may_accumulate)
            self._progress = trainer.fit_loop.state_dict() if self.saves else {_KEY: None}
        return real(*args, **kwargs)

    def save(self) -> str:
        trainer = self.trainer
        by_rank: list[Any] = [[*self._epoch, self.generators]] * trainer.world_size
        if trainer.world_size > 1:
            distributed.all_gather_object(by_rank, by_rank[0])
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(False) | {"global_step": self.updates}
        self._progress["state_dict"][_KEY] = by_rank
        checkpoint["loops"]["fit_loop"] = self._progress
        folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
        path = f"{folder}/epoch={trainer.current_epoch}-step={self.updates}-refused.ckpt"
        try:
            trainer.strategy.save_checkpoint(checkpoint, path)
        finally:
            trainer.strategy.barrier()  # a launcher ends all ranks when the first one does
        return f"They are saved: attach lowtide with a larger budget, and go on with fit(..., ckpt_path={path!r})"
