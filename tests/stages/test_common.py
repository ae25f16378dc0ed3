import os
import signal
from pathlib import Path

import pytest

from stages.common import Done, Record, Refusal, read_records, run_stage

RECORDS = [Record("net", "train", batch_size) for batch_size in (1, 2, 3, 4)]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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
    path.parent.mkdir(parents=True)
    path.write_text(content)
    with pytest.raises(Refusal, match=f"{path}.*{fault}"):
        run_stage("profile", RECORDS[0].model, RECORDS[:1], read_graph, 1)
    assert not Path("artifacts/profile").exists()
