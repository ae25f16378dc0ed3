import json
import subprocess
import sys

import pytest

from lowtide.cli.main import main
from lowtide.formats.files import write_graph
from tests.graphs import training_chain


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_graph(tmp_path / "chain.json", training_chain(8)[0])
    return tmp_path


def test_a_model_is_planned_and_checked_with_the_plans_own_settings(folder, capsys):
    flags = "--batch-size 3 --costs estimate --json -o plan.json --save-graph graph.json"
    assert main(["plan", "transformer", *flags.split()]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["order_bound_bytes"] <= found["peak_bytes"] <= found["arena_peak_bytes"] < found["eager_peak_bytes"]
    assert main(["check", "transformer", "plan.json"]) == main(["check", "graph.json", "plan.json"]) == 0
    assert main(["check", "transformer", "plan.json", "--batch-size", "4"]) == 1
    assert "made with another --batch-size" in capsys.readouterr().err
    assert main(["check", "chain.json", "plan.json"]) == 1
    assert "another graph" in capsys.readouterr().err


def test_a_stored_graph_is_planned_and_checked_without_torch(folder):
    program = (
        "import sys; from lowtide.cli.main import main; "
        "assert not main('plan chain.json --budget 70% -o plan.json'.split()); "
        "assert not main('check chain.json plan.json --budget 70%'.split()); "
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Recomputed" in done.stdout


def test_check_names_the_faulty_instruction(folder, capsys):
    main(["plan", "chain.json", "-o", "plan.json"])
    plan = json.loads((folder / "plan.json").read_text())
    (folder / "plan.json").write_text(json.dumps(plan | {"steps": plan["steps"][1:]}))
    assert main(["check", "chain.json", "plan.json"]) == 1
    assert "instruction 0: operator 'op1' needs value" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "code", "cause"),
    [
        ("plan resnet19", 2, "Did you mean 'resnet18'"),
        ("plan missing.json", 2, "cannot read missing.json"),
        ("plan chain.json --budget lots", 2, "6GiB"),
        ("plan chain.json --budget 1KiB", 1, "lowest peak found"),
        ("plan chain.json --batch-size 2", 2, "already a graph"),
        ("plan chain.json --costs measure", 2, "cannot be measured"),
        ("plan chain.json --solver gurobbi", 2, "glpk"),
        ("plan chain.json -o chain.json", 2, "name a file of its own"),
        ("check chain.json chain.json", 2, "not a lowtide plan"),
    ],
)
def test_an_error_is_one_message_and_an_exit_code(folder, capsys, command, code, cause):
    assert main(command.split()) == code
    printed = capsys.readouterr()
    assert cause in printed.err
    assert (printed.out, printed.err.count("\n")) == ("", 1)
