"""Runs an operator whole and in parts on made-up data, to see whether the library gives the same bits both ways.

The whole one is what does not fit. So on the CPU a large product is tried on a sample of its rows: the rest of its
operands are pages that were never touched, and the rest of its result is handed back while the library writes it.
On a GPU, those tensors of a product that have no room on the card are in the host's memory.
"""

import math
import mmap
import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from pathlib import Path

import torch

from lowtide import private
from lowtide.core.account import Activity, charged
from lowtide.core.progress import working
from lowtide.device.find import require_device
from lowtide.device.interface import is_out_of_memory
from lowtide.device.pinned import PinnedHome, pinnable_bytes
from lowtide.ir import kernels, loss_gradient, scratch, switches
from lowtide.ir.calls import KernelCall, Layout, Part, Trial, cost_key, views
from lowtide.ir.dimensions import SUMS
from lowtide.ir.tensors import arguments, find_operator, tensor_in, tensors_in
from lowtide.measure import verdicts
from lowtide.measure.profile import undisturbed

_PRODUCTS = {f"aten.{name}.default": f"aten.{name}.out" for name in ("mm", "addmm", "bmm", "baddbmm")}
_SAMPLE_BYTES, _RUNS, _RUN = 2**23, 6, 256
_FEWEST_ROWS, _MOST_ROWS = 2, 32
_SMALL_BIAS = 1e-4 / 3
"""It shows whether a bias is added first or last, and is too small to hide the rounding."""
_WORKSPACE_SHARE = 2
"""Any other kernel is taken to need this many times its tensors."""


def same_bits(trial: Trial, room_bytes: float) -> bool | None:
    """None if the trial would need more memory than this, or than there is."""
    if (found := seen(trial)) is not None:
        return found
    kind = (
        _Run
        if len(trial.parts) < 2
        else _Product
        if trial.target in _PRODUCTS
        else _Sum
        if trial.target in SUMS
        else _Run
    )
    if trial.target != loss_gradient.TARGET and not _has_room(trial, kind, room_bytes):
        return None
    with working("checking that tiles keep the bits"), charged(Activity.MEASURING), undisturbed(None), torch.no_grad():
        device = require_device(str(scratch.device_of(trial.call)))
        if arena := device.arena():
            arena.release()
        with switches.switched(switches.current(), trial.call.switches):
            if trial.target == loss_gradient.TARGET:
                found = loss_gradient.agrees(trial.call.args[0].layout, [p.sources[0] for p in _chosen(trial.parts)])
            else:
                found = _unless_out_of_memory(kind(trial, room_bytes))
        device.trim()
    if found is not None:
        verdicts.keep(_key(trial), found, _lasts(trial))
    return found


def _unless_out_of_memory(run: "_Run") -> bool | None:
    """The host may refuse to pin, and `ulimit` counts pages that are never touched."""
    try:
        return run.agrees()
    except Exception as error:
        if is_out_of_memory(error):
            return None
        raise


def _has_room(trial: Trial, kind: type, room_bytes: float) -> bool:
    layouts = [view.layout for view in views(trial.call)]
    on_cpu = scratch.device_of(trial.call).type == "cpu"
    needed_bytes = sum(_touched_bytes(layout) if on_cpu else layout.span_bytes for layout in layouts)
    if kind is _Run:
        return needed_bytes * _WORKSPACE_SHARE <= max(room_bytes, _SAMPLE_BYTES)
    if kind is _Sum and on_cpu:
        part = trial.parts[0].sources[0]
        return _touched_bytes(part) + part.item_bytes * math.prod(part.shape) <= max(room_bytes, _SAMPLE_BYTES)
    if on_cpu:
        scattered_bytes = _FEWEST_ROWS * len(_chosen(trial.parts)) * _scattered_bytes(layouts[-3])
        return min(scattered_bytes, layouts[-3].span_bytes) <= max(room_bytes, _SAMPLE_BYTES)
    return needed_bytes <= room_bytes or needed_bytes <= pinnable_bytes(require_device("cpu").memory_bytes())


def _scattered_bytes(left: Layout) -> int:
    """The pages that one sampled row of a product's left operand touches, if that operand is transposed."""
    terms, step_bytes = min(left.shape[-1], (_RUNS + 2) * _RUN), left.stride[-1] * left.item_bytes
    return 0 if left.stride[-1] == 1 else terms * min(step_bytes, mmap.PAGESIZE)


def seen(trial: Trial) -> bool | None:
    """The answer, if this machine has it already."""
    return verdicts.find(_key(trial), _lasts(trial))


def _lasts(trial: Trial) -> bool:
    return not switches.is_tuned(trial.target, trial.call)


def _key(trial: Trial) -> str:
    calls = (trial.call, *(part.call for part in _chosen(trial.parts)))
    kinds = [
        (cost_key(trial.target, call), [(view.layout.start_bytes % 256, view.layout.stride) for view in views(call)])
        for call in calls
    ]
    device = scratch.device_of(trial.call)
    return repr((kinds, _hardware(str(device), torch.get_num_threads()), switches.current()))


@cache
def _hardware(device: str, _threads: int) -> str:
    return require_device(device).hardware()


def _chosen(parts: Sequence[Part]) -> list[Part]:
    """The first, the last, and one of each other size."""
    by_size = {tuple(layout.shape for layout in part.sources): at for at, part in enumerate(parts[:-1])}
    places = {0, len(parts) // 2, len(parts) - 1, *by_size.values()}
    return [parts[at] for at in sorted(places)]


def _touched_bytes(layout: Layout) -> int:
    run = 1
    for step, size in sorted(zip(layout.stride, layout.shape, strict=True)):
        run *= size if step == run else 1
    count = math.prod(layout.shape)
    return min(layout.span_bytes, count * layout.item_bytes + count // max(1, run) * mmap.PAGESIZE)


class _Run:
    """Every element of every operand is random."""

    def __init__(self, trial: Trial, room_bytes: float) -> None:
        self._trial, self._generator = trial, torch.Generator().manual_seed(0)
        self._written_bytes = max(2 * _SAMPLE_BYTES, room_bytes / 3)
        """How much of a result may be in memory before it is handed back."""
        self._pages: list[mmap.mmap] = []
        self._pinned: list[PinnedHome] = []
        self._card_bytes = math.inf
        """A larger tensor of a GPU's trial is in the host's memory."""
        self._layouts = [view.layout for view in views(trial.call)]
        self._operand_count = len(scratch.operands(trial.call))

    def _zeros(self, layout: Layout) -> torch.Tensor:
        """It has the alignment that it has in the step."""
        layout = layout._replace(offset=layout.start_bytes % 256 // layout.item_bytes)
        size_bytes = max(1, layout.start_bytes + layout.span_bytes)
        if layout.device != "cpu" and size_bytes > self._card_bytes:
            self._pinned.append(PinnedHome(size_bytes, torch.device(layout.device)))
            return tensor_in(self._pinned[-1].on_device(), layout)
        if layout.device != "cpu":
            return tensor_in(
                private.storage_of(torch.zeros(size_bytes, dtype=torch.uint8, device=layout.device)), layout
            )
        self._pages.append(pages := mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE))
        pages.madvise(mmap.MADV_NOHUGEPAGE)
        return tensor_in(private.storage_of(torch.frombuffer(pages, dtype=torch.uint8)), layout)

    def _launch(
        self, call: KernelCall, operands: Sequence[torch.Tensor], out: torch.Tensor | None = None
    ) -> list[torch.Tensor]:
        each = iter(operands)
        args, kwargs = arguments(call, lambda _: next(each))
        if out is not None:
            return [find_operator(_PRODUCTS[self._trial.target])(*args, **kwargs, out=out)]
        results = (kernel := find_operator(self._trial.target))(*args, **kwargs)
        if kernels.written_names(kernel):
            return tensors_in(results)
        returned = results if isinstance(results, tuple) else (results,)
        return [tensor for tensor, view in zip(returned, call.results, strict=True) if view]

    def _slice(self, tensor: torch.Tensor, at: int, part: Part) -> torch.Tensor:
        shape, stride, offset, *_ = part.sources[at]
        return tensor.as_strided(shape, stride, tensor.storage_offset() + offset - self._layouts[at].offset)

    def _operands(self) -> list[torch.Tensor]:
        found = [self._zeros(layout) for layout in self._layouts[: self._operand_count]]
        for tensor in found:
            if tensor.is_floating_point():
                _distinct(tensor).normal_(generator=torch.Generator(tensor.device).manual_seed(tensor.numel()))
        return found

    def agrees(self) -> bool:
        expected = self._launch(self._trial.call, self._operands())
        operands = self._operands()  # the kernel may have written to them
        for part in _chosen(self._trial.parts):
            own = [self._zeros(view.layout) for view in scratch.operands(part.call)]
            for at, (tensor, whole) in enumerate(zip(own, operands, strict=True)):
                _distinct(tensor).copy_(_distinct(self._slice(whole, at, part)))
            places = range(self._operand_count, len(self._layouts))
            wanted = [self._slice(each, at, part) for at, each in zip(places, expected, strict=False)] or expected
            if not all(map(torch.equal, self._launch(part.call, own), wanted)):
                return False
        return True


class _Sum(_Run):
    """One part at a time is random. The rest of the operand is pages that were never touched."""

    def agrees(self) -> bool:
        self._card_bytes = self._written_bytes
        for part in _chosen(self._trial.parts):
            self._pages.clear()
            self._pinned.clear()
            whole, own = self._zeros(self._layouts[0]), self._zeros(scratch.operands(part.call)[0].layout)
            _distinct(own).normal_(generator=torch.Generator(own.device).manual_seed(0))
            _distinct(self._slice(whole, 0, part)).copy_(_distinct(own))
            (expected,), (found,) = self._launch(self._trial.call, [whole]), self._launch(part.call, [own])
            if not torch.equal(found, self._slice(expected, 1, part)):
                return False
            del whole, own
        return True


class _Product(_Run):
    """The terms of each sum cancel in pairs. What is left is rounding alone, which any other order changes, even after
    it is rounded to 16 bits."""

    def agrees(self) -> bool:
        trial, draw, result = self._trial, random.Random(0), self._layouts[-1]
        self._card_bytes = self._written_bytes
        parts, row_bytes = _chosen(trial.parts), result.shape[-1] * result.item_bytes
        most = _SAMPLE_BYTES // max(row_bytes, _scattered_bytes(self._layouts[-3])) // len(parts)
        count = max(_FEWEST_ROWS, min(_MOST_ROWS, most))
        # Parts that are cut by columns get the same rows, and those that are cut by rows the same columns.
        samples = [_rows(part.sources[-1], result, count, random.Random(0)) for part in parts]
        inner = _runs(self._layouts[-2].shape[-2], draw)
        own_columns = [_runs(part.sources[-1].shape[-1], random.Random(0)) for part in parts]
        columns = [own + _first_column(p.sources[-1], result) for own, p in zip(own_columns, parts, strict=True)]
        every_column = torch.cat(columns).unique()
        half = len(inner) // 2
        pairs = torch.randperm(len(inner), generator=self._generator)
        right = torch.randn(len(inner), len(every_column), generator=self._generator)
        right[pairs[half : 2 * half]] = right[pairs[:half]]
        rows = torch.randn(count, len(inner), generator=self._generator)
        rows *= torch.logspace(-2, 2, len(inner))[pairs]  # so that 16-bit terms need rounding too
        rows[:, pairs[half : 2 * half]] = -rows[:, pairs[:half]]
        rows[:, pairs[2 * half :]] = 0

        def operands(
            call: KernelCall, places: Sequence[tuple[tuple[int, ...], int]], own: torch.Tensor, whole: torch.Tensor
        ) -> list[torch.Tensor]:
            """With the whole operand's columns `whole`, as its columns `own`."""
            *others, a, b = [self._zeros(view.layout) for view in scratch.operands(call)]
            for bias in others:
                is_row = call.args[0].layout.span_bytes <= row_bytes or bias.dim() != a.dim() or 1 in bias.shape[:-1]
                for rows_of_bias in [bias] if is_row else [bias[place] for place, _ in places]:
                    _distinct(rows_of_bias).fill_(_SMALL_BIAS)
            for matrix in {place[:-1] for place, _ in places}:
                values = right[:, torch.searchsorted(every_column, whole)]
                b[matrix][inner[:, None].to(b.device), own.to(b.device)] = values.to(b)
            for place, number in places:
                a[place][inner.to(a.device)] = rows[number].to(a)
            return [*others, a, b]

        everywhere = [(whole, number) for sample in samples for number, (whole, _) in enumerate(sample)]
        given = operands(trial.call, everywhere, every_column, every_column)
        out = self._zeros(result)
        with self._keeping_only(out, [place for place, _ in everywhere]):
            self._launch(trial.call, given, out)
        expected = [
            torch.stack([out[place][whole.to(out.device)] for place, _ in sample])
            for sample, whole in zip(samples, columns, strict=True)
        ]
        del given, out
        for part, sample, own, whole, wanted in zip(parts, samples, own_columns, columns, expected, strict=True):
            self._pages.clear()
            self._pinned.clear()
            places = [place for _, place in sample]
            given = operands(part.call, [(place, number) for number, place in enumerate(places)], own, whole)
            out = self._zeros(list(views(part.call))[-1].layout)
            with self._keeping_only(out, places):
                self._launch(part.call, given, out)
            if not torch.equal(torch.stack([out[place][own.to(out.device)] for place in places]), wanted):
                return False
            del given, out
        return True

    @contextmanager
    def _keeping_only(self, out: torch.Tensor, places: Sequence[tuple[int, ...]]) -> Iterator[None]:
        """`out` is the latest of `_zeros`."""
        if not out.is_cpu or out.nbytes <= self._written_bytes:
            yield
            return
        pages, page, ended = self._pages[-1], mmap.PAGESIZE, threading.Event()
        starts = sorted(int(out[place].storage_offset()) * out.element_size() for place in places)
        row_bytes = out.shape[-1] * out.element_size()
        edges = [
            (-(-(a + row_bytes) // page) * page, b // page * page)
            for a, b in pairwise([-row_bytes, *starts, len(pages)])
        ]

        most_bytes = _resident_bytes() + self._written_bytes

        def hand_back() -> None:
            while not ended.wait(0.001):
                for start, stop in edges if _resident_bytes() > most_bytes else ():
                    if start < stop:
                        pages.madvise(mmap.MADV_DONTNEED, start, stop - start)

        (helper := threading.Thread(target=hand_back, daemon=True)).start()
        try:
            yield
        finally:
            ended.set()
            helper.join()


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def _distinct(tensor: torch.Tensor) -> torch.Tensor:
    """Without the repeats of a broadcast."""
    return tensor[tuple(slice(None) if step else slice(1) for step in tensor.stride())]


def _runs(size: int, draw: random.Random) -> torch.Tensor:
    """Indices in a few runs, at both ends and all over."""
    last = max(0, size - _RUN)
    starts = [0, last, *(draw.randint(at * last // _RUNS, (at + 1) * last // _RUNS) for at in range(_RUNS))]
    return torch.tensor(sorted({at for start in starts for at in range(start, min(size, start + _RUN))}))


def _first_column(part: Layout, whole: Layout) -> int:
    return (part.offset - whole.offset) // whole.stride[-1] % whole.shape[-1] if part.shape[-1] < whole.shape[-1] else 0


def _rows(
    part: Layout, whole: Layout, count: int, draw: random.Random
) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Some rows of a part of a product's result, its first and last among them: each in the whole, and in the part."""
    corner = [
        ((part.offset - whole.offset) // step) % size
        for size, step in zip(whole.shape[:-1], whole.stride, strict=False)
    ]
    *batch, rows = part.shape[:-1]
    matrices = [(0,), (batch[0] - 1,)] if batch else [()]
    places = [(*matrices[0], 0), (*matrices[-1], rows - 1)]
    places += [(*draw.choice(matrices), draw.randrange(rows)) for _ in range(count - 2)]
    return [(tuple(a + b for a, b in zip(corner, own, strict=True)), own) for own in dict.fromkeys(places)]
