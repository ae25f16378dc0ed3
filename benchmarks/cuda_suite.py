"""Sets lowtide beside eager, checkpointing and Liger on a GPU, and runs the GPU's checks.

It ends within its time limit, and what did not fit is a row that says so. It needs a card of 80 GB, torch, torchvision,
transformers, peft, numba and pandas, and no installed lowtide. `--device cpu` tries the command itself, at tiny sizes.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "src"))

import pandas as pd  # noqa: E402

from lowtide.core.errors import LowtideError  # noqa: E402
from lowtide.device.find import require_device  # noqa: E402
from lowtide.formats import files  # noqa: E402
from lowtide.formats.sheets import csv_text  # noqa: E402

ROW = ROOT / "benchmarks" / "cuda_row.py"
WAVES = ("llama-1b-lora", "llama-1b"), ("resnet50", "gpt2"), ("trainer", "vit"), ("llama-8b",)
"""The models of a wave share the card. The most telling come first, since the last may not fit in the time."""
MODELS = [model for wave in WAVES for model in wave]
_CHECKERS = 6
_FIGURES = "allocated_bytes", "reserved_bytes", "promised_bytes", "step_s", "host_s", "predicted_s", "first_s"
Row = dict[str, Any]


def rows_of(model: str, device: str) -> list[Row]:
    peer = "liger" if model.startswith("llama") and device == "cuda" and find_spec("liger_kernel") else "checkpoint"
    methods: dict[str, Row] = {"eager": {"method": "eager"}, peer: {"method": peer}}
    like_peer, half = {"beside": (peer, 1)} if device == "cuda" else {}, {"beside": ("eager", 0.5), "capped": True}
    half = half if device == "cuda" else {"budget": "min"}
    if model == "trainer":
        methods["half"] = {"beside": ("eager", 0.5)} if device == "cuda" else half
    elif model == "llama-8b":  # eager does not fit, so checkpointing stands in its place
        methods = {"eager": {"method": "checkpoint"}, "offloaded, capped at 24 GiB": {}}
    elif model.startswith("llama"):
        methods["min"] = {"budget": "min"}
        methods[f"inexact, in {peer}'s memory, capped"] = like_peer | {"options": {"exact": False}, "capped": True}
        methods[f"inexact, in {peer}'s memory, static"] = like_peer | {"options": {"exact": False, "static": True}}
    else:
        methods |= {"no budget": {}, "no budget, static": {"options": {"static": True}}, "half, capped": half}
        methods["half, capped, arena"] = half | {"allocator": "arena"}
        methods["half, capped, inexact"] = half | {"options": {"exact": False}}
    if model == "vit":
        methods["compile"] = {"method": "compile"}
    shared = {"model": model, "device": device, "method": "lowtide"}
    return [shared | {"label": label, "name": f"{model} {label}"} | own for label, own in methods.items()]


def start(name: str, command: list[Any], folder: Path) -> subprocess.Popen:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, sys.path)])}
    with (folder / f"{name}.log").open("w") as log:
        return subprocess.Popen([sys.executable, "-u", *command], stdout=log, stderr=log, env=environment, cwd=ROOT)


def finish(running: dict[str, subprocess.Popen], folder: Path, deadline_s: float) -> dict[str, str]:
    """The status of each. Others may be waiting for a failed row's figures, so it leaves some."""
    while time.monotonic() < deadline_s and any(process.poll() is None for process in running.values()):
        for name, process in running.items():
            if process.poll() and not (path := folder / f"{name}.json").exists():
                path.write_text("{}")
        time.sleep(0.1)
    statuses = {name: {None: "timed out", 0: "ok"}.get(process.poll(), "failed") for name, process in running.items()}
    for process in running.values():
        process.kill()
        process.wait()
    return statuses


def run_rows(rows: list[Row], folder: Path, deadline_s: float) -> list[Row]:
    if time.monotonic() >= deadline_s:
        return [row | {"status": "timed out"} for row in rows]
    running = {row["name"]: start(row["name"], [ROW, json.dumps(row), folder], folder) for row in rows}
    statuses, found = finish(running, folder, deadline_s), []
    for row in rows:
        found.append(row | {"status": statuses[row["name"]]})
        with suppress(FileNotFoundError):
            found[-1] |= json.loads((folder / f"{row['name']}.json").read_text())
        if found[-1]["status"] == "failed":
            print(f"{row['name']} failed:", (folder / f"{row['name']}.log").read_text()[-1500:], flush=True)
    return found


def run_checks(device: str, folder: Path, deadline_s: float) -> bool:
    command = ["-m", "tests.device.checks", device]
    shares = (f"{at}/{_CHECKERS}" for at in range(_CHECKERS))
    running = {f"checks {share[0]}": start(f"checks {share[0]}", [*command, share], folder) for share in shares}
    statuses = finish(running, folder, deadline_s)
    for name, status in statuses.items():
        print(
            (folder / f"{name}.log").read_text() + "FAIL the rest ran out of time\n" * (status == "timed out"), end=""
        )
    return set(statuses.values()) == {"ok"}


def tabulate(rows: list[Row]) -> pd.DataFrame:
    found = pd.DataFrame(rows).reindex(columns=["model", "label", "status", *_FIGURES, "retries", "loss", "bits"])
    eager = found[found.label == "eager"].set_index("model").loc[found.model].set_index(found.index)
    table = found[["model", "label", "status"]].rename(columns={"label": "method"})
    for name in ("allocated", "reserved", "promised"):
        table[f"{name}_mib"] = (found[f"{name}_bytes"] / 2**20).round()
    for name in ("step", "host", "predicted"):
        table[f"{name}_ms"] = (found[f"{name}_s"] * 1000).round(1)
    return table.assign(
        time_over_eager=(found.step_s / eager.step_s).round(2),
        first_s=found.first_s.round(),
        retries=found.retries,
        loss=found.loss.round(4),
        equal_bits=(found.bits == eager.bits).where(found.bits.notna()),
    )


def main(arguments: list[str] | None = None) -> int:
    start_s, parser = time.monotonic(), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--timeout", type=float, default=450, metavar="S", help="for everything (default: 450)")
    parser.add_argument("--logs", type=Path, metavar="FOLDER", help="keep each row's plan or error in this new folder")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE.csv", help="also write the table here")
    options = parser.parse_args(arguments)
    print(require_device(options.device).hardware(), flush=True)
    rows, passed, deadline_s = [], None, start_s + options.timeout
    with tempfile.TemporaryDirectory(prefix="lowtide-") as name:
        if options.logs and options.logs.exists():
            parser.error(f"{options.logs} exists already")
        (folder := (options.logs or Path(name)).resolve()).mkdir(parents=True, exist_ok=True)
        for wave in WAVES:
            if wave is WAVES[-2]:
                passed = run_checks(options.device, folder, deadline_s)
            chosen = [row for model in wave if model in options.models for row in rows_of(model, options.device)]
            rows += run_rows(chosen, folder, deadline_s)
    table = tabulate(rows)
    print(table.to_string(index=False, na_rep=""))
    print(f"All measured but the promise and the prediction, in {time.monotonic() - start_s:.0f} s.")
    if options.output:
        cells = table.astype(object).where(table.notna(), None).values.tolist()
        files.write_text(options.output, csv_text(list(table), cells))
    return int(not passed or any(row["status"] == "failed" for row in rows if row["method"] == "lowtide"))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except LowtideError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
