import json
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

from lowtide.formats.files import write_text
from stages.common import Done, Record, Refusal, inputs_path, read_records, run_stage

RECORDS = [Record("net", "train", batch_size) for batch_size in (1, 2, 3, 4)]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("stages.common.settings", lambda: SimpleNamespace(model_files={"net": "net.py"}))
    Path("net.py").touch()
    for stage in ("load", "profile"):
        give_inputs(stage)


def give_inputs(stage, attempt=None, **settings):
    write_text(inputs_path(stage, "net"), json.dumps({"settings": settings, "code": "", "attempt": attempt}))


def fragile(record):
    if record.batch_size == 2:
        raise ValueError("two is\ntoo many")
    if record.batch_size == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return Done("fine", 10 * record.batch_size)


def read_graph(record):
    return Done(record.graph().name)


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_case_that_raises_or_is_killed_keeps_its_cause_and_the_rest_go_on(jobs, capsys):
    run_stage("load", RECORDS[0].model, RECORDS, fragile, jobs)
    records = read_records("load", "net")
    assert [record.found for record in records] == [10, None, None, 40]
    assert records[1].error == "ValueError: two is too many"
    assert "killed" in records[2].error
    assert "[4/4" in capsys.readouterr().out


def worked_on(records, stop_at=None):
    """The batch sizes that a run of the stage really does. As DVC does, it first deletes the stage's folder."""

    def work(record):
        if record.batch_size == stop_at:
            raise Refusal("killed")
        write_text(Path(f"ran/{record.batch_size}"), "")
        write_text(record.path("load"), str(record.batch_size))
        return fragile(record)

    for folder in ("ran", "artifacts/load"):
        shutil.rmtree(folder, ignore_errors=True)
    run_stage("load", "net", records, work, 1)
    assert all(each.path("load").read_text() == str(each.batch_size) for each in records)
    return sorted(int(path.name) for path in Path().glob("ran/*"))


def test_finished_cases_are_kept_unless_their_inputs_change_or_the_stage_is_forced():
    first, failing, _, last = RECORDS
    with pytest.raises(Refusal):
        worked_on([first, last], stop_at=4)
    assert worked_on([first, last]) == [4]
    give_inputs("load", batch_sizes=[1, 2, 4])
    assert worked_on([first, failing, last]) == [2]
    give_inputs("load", "another", batch_sizes=[1, 2, 4])
    assert worked_on([first, failing, last]) == [2]
    assert [record.found for record in read_records("load", "net")] == [10, None, 40]
    assert worked_on([first, failing, last]) == [1, 2, 4]
    Path("net.py").write_text("edited")
    assert worked_on([first, last]) == [1, 4]


def test_a_later_stage_passes_a_failure_on():
    run_stage("load", RECORDS[0].model, RECORDS[:2], fragile, 1)
    run_stage("profile", RECORDS[0].model, read_records("load", "net"), fragile, 1)
    assert [record.failed_in for record in read_records("profile", "net")] == [None, "load"]


@pytest.mark.parametrize(
    ("content", "fault"),
    [('{"format": "lowtide.gr', "cut off"), ('{"format": "lowtide.graph", "version": 9}', "version 9")],
)
def test_an_unreadable_artifact_stops_the_stage_by_name(content, fault):
    path = RECORDS[0].path("load")
    run_stage("load", "net", RECORDS[:1], None, 1)
    path.write_text(content)
    with pytest.raises(Refusal, match=f"{path}.*{fault}"):
        run_stage("profile", RECORDS[0].model, RECORDS[:1], read_graph, 1)
    assert not Path("artifacts/profile").exists()
