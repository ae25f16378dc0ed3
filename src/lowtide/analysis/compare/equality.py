"""Whether a method computes eager's bits, and how far off it is if not. Eager's tensors wait on disk."""

import math
from pathlib import Path
from typing import Any

import torch

from lowtide.capture import trees
from lowtide.zoo.build import Workload

PARTS = ("first_result", "last_result", "state")
GENERATOR = "the random generator"
_CHUNK_ELEMENTS = 2**22


def tensors_in(tree: Any) -> dict[str, torch.Tensor]:
    return {path: item.detach() for path, item, _ in trees.walk(tree) if torch.is_tensor(item)}


def final_state(work: Workload) -> dict[str, torch.Tensor]:
    """Parameters, buffers and optimizer state by name, and the generator's state."""
    model: Any = work.state[0]
    optimizers = [item for item in work.state if isinstance(item, torch.optim.Optimizer)]
    found = dict([*model.named_parameters(), *model.named_buffers()])
    for name, parameter in model.named_parameters():
        for kept in (optimizer.state.get(parameter, {}) for optimizer in optimizers):
            found |= {f"{key} of {name}": value for key, value in kept.items() if torch.is_tensor(value)}
    cuda = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return found | {GENERATOR: torch.cat([torch.get_rng_state(), *cuda])}


def difference(expected: torch.Tensor | None, found: torch.Tensor | None) -> float | None:
    """None for the same bits. Otherwise the largest absolute difference, which is infinite where it has no size."""
    if expected is None or found is None or (expected.shape, expected.dtype) != (found.shape, found.dtype):
        return math.inf
    largest = None
    for left, right in zip(_chunks(expected), _chunks(found), strict=True):
        right = right.cpu()
        if not torch.equal(left.view(torch.uint8), right.view(torch.uint8)):
            wide = torch.complex128 if left.is_complex() else torch.float64
            left, right = left.to(wide), right.to(wide)
            alike = (left == right) | (left.isnan() & right.isnan())
            gaps = (left - right).abs().nan_to_num(math.inf, math.inf).masked_fill(alike, 0)
            largest = max(largest or 0.0, gaps.max().item())
    return largest


def _chunks(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    flat = tensor.to_dense().resolve_conj().contiguous().view(-1)
    return flat.as_strided((len(flat),), (1,)).split(_CHUNK_ELEMENTS)  # a lone element may have any stride


class Reference:
    """The leader writes each part into the folder; any other method is held against what is there."""

    def __init__(self, folder: Path, leads: bool) -> None:
        self._folder, self._leads = folder, leads
        self._differences: dict[str, dict[str, float]] = {}
        self._note = ""

    def hold(self, part: str, tree: Any) -> None:
        tensors = {name: tensor.detach() for name, tensor in tree.items()} if part == "state" else tensors_in(tree)
        path = self._folder / part
        if self._leads:
            self._write(path, tensors)
            self._differences[part] = {}
            if part == "last_result" and any(chunk.isnan().any() for t in tensors.values() for chunk in _chunks(t)):
                self._note += "Its last result holds NaN, so being equal to it says little."
        elif path.exists():
            expected = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
            found = {name: difference(expected.get(name), tensors.get(name)) for name in expected | tensors}
            self._differences[part] = {name: size for name, size in found.items() if size is not None}

    def _write(self, path: Path, tensors: dict[str, torch.Tensor]) -> None:
        partial = path.with_suffix(".partial")
        try:
            torch.save(tensors, partial)
            partial.replace(path)
        except (OSError, RuntimeError):
            partial.unlink(missing_ok=True)
            self._note = f"Its tensors could not be kept in {path.parent.parent} to compare with; set TMPDIR. "

    def figures(self) -> dict[str, Any]:
        """The fields of a row. Nothing is known unless every part could be compared."""
        if len(self._differences) < len(PARTS):
            return {}
        equal = not any(self._differences.values())
        first, last, whole = (self._differences[part] for part in PARTS)
        state = {name: size for name, size in whole.items() if name != GENERATOR}
        sizes = [max(found.values(), default=0.0) for found in (first, last, state)]
        figures = {f"{part}_difference": s if math.isfinite(s) else None for part, s in zip(PARTS, sizes, strict=True)}
        if equal:
            return {"equal": True, **figures, "note": self._note.strip()}
        note = "Off from eager by up to {:.2g} in the first result, {:.2g} in the last and {:.2g} in the state"
        note = note.format(*sizes)
        if state:
            note += f" (tensors that differ: {len(state)}; the most: {max(state, key=state.__getitem__)})"
        note += ". It draws other random numbers." if GENERATOR in whole else "."
        return {"equal": False, **figures, "note": note}
