"""`lowtide.compare`: eager, the peers and lowtide, each measured in a fresh process on the same weights and inputs."""

import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from lowtide.analysis.compare.choice import PEERS, choose_methods
from lowtide.analysis.compare.process import run_job
from lowtide.analysis.compare.records import KINDS, OK, CompareSettings, Comparison, Job, Method, Row, as_csv, as_json
from lowtide.core.errors import InputError
from lowtide.zoo.spec import Case, ModelSpec, choose

__all__ = [
    "CompareSettings",
    "Comparison",
    "Method",
    "Row",
    "as_csv",
    "as_json",
    "choose_methods",
    "compare",
    "compare_case",
]


def compare(
    source: str | PathLike[str],
    *,
    methods: str | Sequence[str] = KINDS,
    budget: float | str | Sequence[float | str | None] | None = None,
    spill: bool = False,
    timeout: float = 30,
    backend: str = "inductor",
    dynamic: bool = False,
    activation_memory_budget: float | Sequence[float] | None = None,
    steps: int = CompareSettings.steps,
    threads: int | None = None,
    method_timeout: float = CompareSettings.method_timeout_s,
    snapshots: str | PathLike[str] | None = None,
    exact: bool = True,
    **settings: Any,
) -> Comparison:
    """Run a model's step in several ways, and measure each. Print the result for a table; `.rows` has the figures.

    Args:
        source: a model's name, a Hugging Face id or config folder, or `package.module:factory`.
        methods: some of `eager`, `checkpoint`, `chunked` (with a chunked loss, for language models), `compile` and
            `lowtide`.
        budget, spill, timeout, exact: as for `optimize`. A list gives a row for each budget. `"checkpoint"` and
            `"chunked"` stand for the peak that this method measured.
        backend, dynamic, activation_memory_budget: for `torch.compile`. A list gives a row for each budget.
        steps: how many steady steps are timed.
        threads: PyTorch's own number by default.
        method_timeout: seconds after which a method's process is ended.
        snapshots: a folder for a memory snapshot of each method.
        settings: for the model, such as `batch_size`, `seq_len`, `mode`, `autocast`, `device` and `options`.

    A method that fails is a row with its cause.
    """
    chosen = choose_methods(methods, budget, spill, timeout, backend, dynamic, activation_memory_budget, exact)
    how = CompareSettings(steps, threads, method_timeout, None if snapshots is None else fspath(snapshots))
    return compare_case(*choose(source, **settings), chosen, how)


def compare_case(
    spec: ModelSpec,
    case: Case,
    methods: Sequence[Method],
    settings: CompareSettings,
    starting: Callable[[Method], None] | None = None,
) -> Comparison:
    """The first method, if it is eager, is what the others are held against. `starting` is told of each in turn."""
    if case.ranks != 1:
        raise InputError("a comparison runs in one process; leave out the number of ranks")
    snapshots = None if settings.snapshots is None else _writable(Path(settings.snapshots))
    rows: list[Row] = []
    hardware = ""
    with tempfile.TemporaryDirectory(prefix="lowtide-") as reference:
        for method in methods:
            if method.kind == "chunked" and not (spec.transformers and case.mode == "train") and len(methods) > 2:
                continue
            if starting:
                starting(method)
            if (peer := method.options.get("budget")) in PEERS:
                peer_bytes = next((row.warm_peak_bytes for row in rows if row.method == peer), None)
                if not peer_bytes:
                    rows.append(
                        Row(method.kind, method.label, "skipped", "checkpointing gave no peak to use as a budget")
                    )
                    continue
                method = replace(method, options={**method.options, "budget": peer_bytes})
            if method.kind in PEERS and case.mode != "train":
                rows.append(Row(method.kind, method.label, "skipped", "there is no backward pass to recompute for"))
                continue
            stem = re.sub(r"[^\w.]+", "-", method.label.replace("%", "percent"))
            snapshot = None if snapshots is None else str(snapshots / stem)
            leads = method.kind == "eager" and not rows
            job = Job(spec, case, method, settings, reference, leads, snapshot)
            row, found_on = run_job(job)
            rows.append(row)
            hardware = hardware or found_on
    ran = asdict(replace(case, batch_size=spec.batch_size(case)))
    return Comparison(spec.name, ran, hardware, settings.steps, tuple(_beside(rows[0], row) for row in rows))


def _beside(eager: Row, row: Row) -> Row:
    if eager.method != "eager" or eager.status != OK:
        return row

    def ratio(eagers: float | None, own: float | None) -> float | None:
        return eagers / own if eagers and own else None

    compression = ratio(eager.warm_peak_bytes, row.warm_peak_bytes)
    return replace(row, speedup=ratio(eager.step_s, row.step_s), compression_ratio=compression)


def _writable(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write snapshots in {folder}: {error.strerror}; name another folder") from None
    return folder
