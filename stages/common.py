"""What the stages share: the layout of artifacts, and the loop over one model's cases.

artifacts/STAGE/MODEL/ holds a file for each case, and `cases.json`, written last, with each case's record. A case
that fails keeps its record and its cause, and later stages pass it on. Only unusable input fails a stage. The seconds
that solves took are in artifacts/times/, so that equal inputs give equal files everywhere else.
"""

import os
import select
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from lowtide.child import Child, NoAnswer
from lowtide.core.costs import Costs
from lowtide.core.errors import InputError, LowtideError, unknown
from lowtide.core.graph import Graph
from lowtide.core.plan import Plan
from lowtide.formats import files
from lowtide.formats.records import from_json, to_json
from stages.finished import Finished, digest
from stages.schema import settings

ARTIFACTS = Path("artifacts")
RESULTS = Path("results")
STAGES = ("load", "profile", "reorder", "address", "remat_spill", "verify")
SOLVING = ("reorder", "address", "remat_spill")
_READS = {
    "load": (),
    "profile": STAGES[:1],
    "reorder": STAGES[:2],
    "address": STAGES[:3],
    "remat_spill": STAGES[:3],
    "verify": ("load", "profile", "address", "remat_spill"),
}
_HEARTBEAT_S = 30


class Refusal(InputError):
    """Input that no case can use, so the stage stops."""


@contextmanager
def refusing() -> Iterator[None]:
    """End the process with one message, and no traceback, on an error that was raised on purpose."""
    try:
        yield
    except LowtideError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(130)


@contextmanager
def reading() -> Iterator[None]:
    """An artifact that cannot be read stops the stage: it is no fault of the case."""
    try:
        yield
    except Refusal:
        raise
    except LowtideError as error:
        raise Refusal(f"{error}. `dvc repro` restores or remakes an artifact") from None


def model_argument() -> str:
    model = " ".join(sys.argv[1:])
    if model not in settings().models:
        raise unknown("model", model, settings().models)
    return model


def cores() -> int:
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return settings().jobs or available


@dataclass(frozen=True)
class Record:
    """One case, as a stage left it."""

    model: str
    mode: str
    batch_size: int
    failed_in: str | None = None
    error: str | None = None
    found: Any = None
    """What the stage has to say beside its files, as plain JSON."""
    times_s: Any = None
    """By the name of a plan, the seconds of each of its solves, and then of all."""
    is_provisional: bool = False
    """It is to be done again at the next run."""

    @property
    def label(self) -> str:
        return f"{self.model} {self.mode} batch {self.batch_size}"

    @property
    def stem(self) -> str:
        return f"{self.mode}-{self.batch_size}"

    def path(self, stage: str, part: str = "") -> Path:
        return ARTIFACTS / stage / self.model / f"{self.stem}{part and '.'}{part}.json"

    def files_of(self, stage: str) -> list[Path]:
        return list(self.path(stage).parent.glob(f"{self.stem}.*"))

    def as_left_by(self, stage: str) -> "Record":
        for other in read_records(stage, self.model):
            if other.label == self.label:
                return other
        raise Refusal(f"{self.path(stage).parent} lacks the case {self.label}; run `dvc repro`")

    def graph(self) -> Graph:
        with reading():
            return files.read_graph(self.path("load"))

    def costs(self, graph: Graph) -> Costs:
        with reading():
            return files.read_costs(self.path("profile"), graph)

    def plan(self, graph: Graph, stage: str, part: str = "") -> Plan:
        with reading():
            return files.read_plan(self.path(stage, part), graph)


def inputs_path(stage: str, model: str) -> Path:
    return ARTIFACTS / "inputs" / stage / f"{model}.json"


def times_path(stage: str, model: str) -> Path:
    return ARTIFACTS / "times" / model / f"{stage}.json"


def read_records(stage: str, model: str) -> list[Record]:
    path = ARTIFACTS / stage / model / "cases.json"
    with reading():
        body = files.read_document(path, "cases")
        with files.naming(path):
            return list(from_json(tuple[Record, ...], body.get("cases"), "cases"))


@dataclass(frozen=True)
class Done:
    """A case's line of progress, and what to keep in its record."""

    summary: str
    found: Any = None
    times_s: Any = None
    is_provisional: bool = False


Work = Callable[[Record], Done]


def continue_from(earlier: str, stage: str, work: Work | None, jobs: int) -> None:
    """Run the stage on the cases that an earlier one left, for the model on the command line."""
    model = model_argument()
    run_stage(stage, model, read_records(earlier, model), work, jobs)


def run_stage(stage: str, model: str, records: list[Record], work: Work | None, jobs: int) -> None:
    """Do each of one model's cases that has not failed, and write the records. With no `work` the stage is off."""
    found = {each.stem: replace(each, found=None, is_provisional=False) for each in records}
    if work:
        inputs = files.read_json(inputs_path(stage, model))
        keys = {stem: _key(stage, each, inputs) for stem, each in found.items() if each.failed_in is None}
        finished, waiting = Finished(stage, model, digest([inputs, keys], ())), []
        for stem, key in keys.items():
            if known := finished.restore(stem, key, ARTIFACTS / stage / model):
                found[stem] = from_json(Record, known)
                print(f"{stage} {found[stem].label}: finished before", flush=True)
            else:
                waiting.append(found[stem])

        def note(record: Record) -> None:
            found[record.stem] = record
            if not needs_another_try(stage, record):
                finished.keep(record.stem, keys[record.stem], to_json(record), record.files_of(stage))

        run_cases(stage, waiting, work, jobs, note)
        finished.end()
    if stage in SOLVING:
        files.write_document(times_path(stage, model), "times", {stem: each.times_s for stem, each in found.items()})
    cases = tuple(replace(each, times_s=None) for each in found.values())
    files.write_document(ARTIFACTS / stage / model / "cases.json", "cases", {"cases": to_json(cases)})


def needs_another_try(stage: str, record: Record) -> bool:
    return record.failed_in == stage or record.is_provisional


def _key(stage: str, record: Record, inputs: Any) -> str:
    """All that this case depends on. Which other cases there are is no part of that."""
    own = {key: item for key, item in inputs["settings"].items() if key not in ("modes", "batch_sizes")}
    earlier = [to_json(record.as_left_by(each)) for each in _READS[stage]]
    paths = [path for each in _READS[stage] for path in record.files_of(each)]
    return digest([own, inputs["code"], earlier], paths or [Path(settings().model_files[record.model])])


def run_cases(
    stage: str, records: list[Record], work: Work, jobs: int, note: Callable[[Record], None] = lambda _: None
) -> list[Record]:
    """Cases run in child processes, so that one which crashes or exhausts memory takes no other with it."""
    waiting = deque(at for at, record in enumerate(records) if record.failed_in is None)
    finished, total, started_s = list(records), len(waiting), time.monotonic()
    busy: dict[Child, int] = {}
    idle: list[Child] = []
    with ExitStack() as children:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                child = idle.pop() if idle else children.enter_context(Child(partial(_attempt, stage, work)))
                busy[child] = at = waiting.popleft()
                child.ask(records[at])
            ready = select.select(list(busy), [], [], _HEARTBEAT_S)[0]
            if not ready:
                print(f"{stage}: still at {records[min(busy.values())].label}", flush=True)
            for child in ready:
                at = busy.pop(child)
                try:
                    answer = child.answer()
                    idle.append(child)
                except NoAnswer as failure:
                    answer = _failure(stage, records[at], str(failure))
                if isinstance(answer, Refusal):
                    raise answer
                finished[at], summary = answer
                note(finished[at])
                progress = f"[{total - len(waiting) - len(busy)}/{total}, {time.monotonic() - started_s:.0f} s]"
                print(f"{stage} {progress} {records[at].label}: {summary}", flush=True)
    return finished


def _attempt(stage: str, work: Work, record: Record) -> tuple[Record, str] | Refusal:
    try:
        done = work(record)
    except Refusal as refusal:
        return refusal
    except LowtideError as error:
        return _failure(stage, record, str(error))
    except Exception as error:  # noqa: BLE001 - a model's own code may raise anything
        traceback.print_exc(limit=-3)
        return _failure(stage, record, f"{type(error).__name__}: {error}")
    return replace(record, found=done.found, times_s=done.times_s, is_provisional=done.is_provisional), done.summary


def _failure(stage: str, record: Record, cause: str) -> tuple[Record, str]:
    cause = " ".join(cause.split())[:1000]
    return replace(record, failed_in=stage, error=cause), f"FAILED: {cause}"


def missing_for_running() -> str | None:
    """What this machine lacks to run kernels on the device of the settings. Call it in a worker: it imports torch."""
    try:
        import torch
    except ImportError:
        return "torch is not installed"
    return "this machine has no CUDA device" if settings().device == "cuda" and not torch.cuda.is_available() else None


def require_torch(purpose: str, way_out: str) -> None:
    """To go on without would put a poorer result into the cache, from which other machines would take it."""
    if missing := missing_for_running():
        raise Refusal(f"{missing}, which {purpose} needs; {way_out}")


def require_device() -> None:
    """Stop a run that could only end in a profile that cannot be measured."""
    if settings().profile.costs == "measure" and (missing := missing_for_running()):
        raise Refusal(f"{missing}; set device=cpu or profile.costs=estimate, or `dvc pull` a profile made elsewhere")
