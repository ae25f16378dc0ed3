"""One call of a step under a follower: what is put in place around its Python, and how the call is taken back."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter

from lowtide import private
from lowtide.capture import patches, residence, trees
from lowtide.capture.follower import Follower
from lowtide.capture.frames import run_step, user_line
from lowtide.capture.interfaces import Use
from lowtide.capture.optimizers import Updates
from lowtide.capture.paths import Paths
from lowtide.capture.rollback import Checkpoint
from lowtide.capture.segment import Purpose, Segment
from lowtide.capture.shapes import Allowance
from lowtide.capture.state import Declared, ModulesAndOptimizers
from lowtide.capture.tracker import NO_DATA, UNKNOWN, UNWRITTEN
from lowtide.core.errors import CaptureError
from lowtide.ir import switches


class FollowedCall(ABC):
    """A subclass decides what becomes of the nodes: it is the follower's `Executor`."""

    def __init__(
        self,
        state: ModulesAndOptimizers,
        paths: Paths,
        purpose: Purpose,
        max_bytes: float,
        max_flops: float,
        arguments: object = None,
    ) -> None:
        """A kernel over `max_bytes` or `max_flops` is not run to check the layouts of its results.

        Without the call's `arguments`, every storage counts as private.
        """
        self.declared, self._paths = Declared(state), paths
        self.follower = Follower(paths, self, purpose, Allowance(max_bytes, max_flops, self.stop))
        self.assumes_gpu = False
        self.replicas: patches.StandIn | None = None
        self.updates = Updates(self.follower)
        kinds = set(map(type, self.declared.tensors))
        if any(issubclass(kind, UninitializedParameter | UninitializedBuffer) for kind in kinds):
            raise CaptureError("a lazy module has no weights yet. Call the model once before the first step.")
        if not paths.tracker.are_plain(self.declared.tensors):
            _require_known_devices(self.declared)
        with self.follower.own_work():
            if not paths.forms and (on_gpu := next((t for t in self.declared.tensors if t.is_cuda), None)) is not None:
                self.follower.use_gpu(on_gpu.device.index)
            self._judge_storages(arguments)
            if purpose is not Purpose.RECORD:
                residence.settle(paths.tracker, self.declared)
            self.begin_segment([])
            self.checkpoint = Checkpoint(self.segment)

    def _judge_storages(self, arguments: object) -> None:
        declared = self.declared
        if arguments is None:
            self._paths.tracker.forget_verdicts(True)
        else:
            state, gradients = declared.tensors + declared.optimizer_tensors(), list(declared.gradients().values())
            if declared.has_shards:
                state, gradients = [*map(private.local_of, (*state, *gradients))], []
            self._paths.visibility.before_call(state, gradients, trees.nearest_tensors(arguments), declared.bound())

    def begin_segment(self, carried: Sequence[torch.Tensor]) -> None:
        self._paths.visibility.forget_segment()
        self.segment = Segment(self._paths, self.declared, carried)

    def renew_checkpoint(self, line: str) -> None:
        """What the step has done before this line can no longer be taken back."""
        self.checkpoint.applied.close()
        self.checkpoint = Checkpoint(self.segment, line)
        self.checkpoint.before_python()
        self.follower.first_states.clear()

    def require_unchanged(self) -> None:
        """A kernel that runs late must find what it would have found when it was issued."""
        number = max(self.segment.tracker.first_changed(), self._paths.visibility.written_through_view())
        if number != UNKNOWN:
            owner = getattr(self.segment.watched().get(number), "owner", None)
            name = (
                "a tensor" if owner is None else self.declared.names.get(id(self.declared.tensors[owner]), "a tensor")
            )
            raise CaptureError(
                f"another thread has written to {name} of shape {list(self.segment.collect_outside()[number].shape)}, "
                "which the step had used in kernels that lowtide puts off. Wake that thread after the step, or hand it "
                "the work inside the step with a pool's submit(), which lowtide sees."
            )

    def before_writing(self, tensors: Sequence[torch.Tensor]) -> None:
        applied = self.checkpoint.applied
        applied.keep(*[tensor for tensor in tensors if private.storage_address(tensor) not in applied.made])

    def before_collective(self) -> None:
        return None

    def measured(self, run: Callable[[], Any], device: torch.device) -> tuple[Any, int]:
        return run(), 0

    @abstractmethod
    def launch(self) -> None: ...

    @abstractmethod
    def values_for(self, used: Sequence[Use]) -> Sequence[torch.Tensor]: ...

    @abstractmethod
    def end_segment(self) -> None: ...

    @abstractmethod
    def stop(self) -> None: ...

    def follow(
        self,
        function: Callable[..., Any],
        args: Any,
        kwargs: Any,
        replicas: patches.StandIn,
        replacements: patches.Replacements = (),
    ) -> Any:
        """Run the step's Python."""
        follower, self.replicas = self.follower, replicas
        with follower.own_work():
            self.checkpoint.before_python()
        modes = switches.thread_modes()
        try:
            with (
                patches.applied(self, replacements),
                follower.following(self.declared.has_shards),
                replicas.standing_in(),
            ):
                result = run_step(function, args, kwargs)
        except Exception as error:
            if follower.failure is None and (cause := _hidden_access(str(error))):
                line = user_line(reversed(list(traceback.walk_tb(error.__traceback__))))
                follower.failure = CaptureError(f"{line}: {cause}")
            if follower.failure is not None and follower.failure is not error:
                raise follower.failure from None
            raise
        except BaseException:  # a signal may have caught one of PyTorch's own contexts halfway
            switches.set_thread_modes(modes)
            raise
        if follower.failure is not None:
            raise follower.failure
        return result

    def undo(self) -> list[str]:
        """Returns what is not as it was, in words."""
        with private.bare_dispatch(), private.without_torch_function(), torch.no_grad():
            self.stop()
            self.updates.withdraw_promises()
            torch.clear_autocast_cache()  # it may hold pending casts
            return self.checkpoint.restore(list(self.follower.first_states.values()))

    def close(self) -> None:
        """This object is in reference cycles, and must keep no tensor until they are collected."""
        with private.bare_dispatch(), private.without_torch_function():
            self.segment.tracker.clear()
            self.segment.tracker.note_data([])
        self._paths.visibility.after_call()
        self.checkpoint.applied.close()
        self.updates.forget()
        self.follower.failure = None
        for holder in (self.segment, self.checkpoint, self.replicas):
            if holder is not None:
                vars(holder).clear()


def _hidden_access(message: str) -> str | None:
    if NO_DATA in message:
        return (
            "this reaches for the memory of a tensor that is not computed yet, in a way that lowtide cannot see. "
            "Call the tensor's .data_ptr() first, which computes it, or do this outside the step. If another thread "
            "has raised this, give it the tensor with a pool's submit() or a queue's put()."
        )
    return (
        f"{UNWRITTEN.removeprefix('lowtide: ')}. For an extension, call .data_ptr() first."
        if UNWRITTEN in message
        else None
    )


def _require_known_devices(declared: Declared) -> None:
    for tensor in declared.tensors:
        if not (tensor.is_cpu or tensor.is_cuda):
            raise CaptureError(
                f"{declared.names.get(id(tensor), 'a parameter')} is on the device {tensor.device.type!r}, and lowtide "
                "plans for the CPU and for CUDA. Put the whole model on one of those."
            )
