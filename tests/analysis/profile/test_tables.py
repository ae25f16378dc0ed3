import csv
import json
import subprocess
import sys

import pytest
from hypothesis import given

from lowtide.analysis.profile.operators import CHAINS
from lowtide.analysis.profile.tables import COLUMNS, MEAN, Filter, make_tables, write_tables
from lowtide.core.errors import InputError
from lowtide.core.graph import Phase
from tests.graphs import Builder, problems


def diamond():
    """mm feeds relu, which feeds sin and cos, which add joins. Backward reads mm's result too. 20 s in all."""
    builder = Builder()
    (a,) = builder.run([], [64], time_s=8, target="aten.mm.default", module="body.first")
    (b,) = builder.run([a], [64], time_s=4, target="aten.relu.default", module="body.second")
    (c,) = builder.run([b], [64], time_s=1, target="aten.sin.default", module="head")
    (d,) = builder.run([b], [64], time_s=2, target="aten.cos.default", module="head")
    (e,) = builder.run([c, d], [64], time_s=3, target="aten.add.Tensor")
    builder.run([a, e], [64], time_s=2, target="aten.add.Scalar", module="body.first", phase=Phase.BACKWARD)
    return builder.finish()


def lone():
    builder = Builder()
    builder.run([], [64], time_s=500, target="aten.mm.default")
    return builder.finish()


def column(tables, name, figure, model="a"):
    return {row[COLUMNS[name][2]]: row[figure] for row in tables[name] if row["model"] == model}


def test_types_share_the_time_and_each_model_weighs_the_same_in_the_mean():
    tables = make_tables([("a", *diamond()), ("b", *lone())])
    assert column(tables, "operators", "share") == {"mm": 0.4, "add": 0.25, "relu": 0.2, "cos": 0.1, "sin": 0.05}
    assert column(tables, "operators", "share", MEAN) == pytest.approx(
        {"mm": 0.7, "add": 0.125, "relu": 0.1, "cos": 0.05, "sin": 0.025}
    )


def test_chains_stay_in_their_phase_and_name_a_fan_out_or_fan_in():
    tables = make_tables([("a", *diamond())])
    assert column(tables, "successors1", "time_s") == {
        "mm -> relu": 8, "relu -> (fan-out)": 4, "sin -> add": 1, "cos -> add": 2, "add -> (end)": 5
    }  # fmt: skip
    assert column(tables, "successors2", "chain_share") == {
        "mm -> relu -> (fan-out)": 0.6, "relu -> (fan-out)": 0.2, "sin -> add -> (end)": 0.2,
        "cos -> add -> (end)": 0.25, "add -> (end)": 0.25,
    }  # fmt: skip
    assert column(tables, "predecessors1", "time_s") == {
        "(start) -> mm": 8, "mm -> relu": 4, "relu -> sin": 1, "relu -> cos": 2, "(fan-in) -> add": 3,
        "(start) -> add": 2,
    }  # fmt: skip
    assert column(tables, "predecessors2", "chain_share")["mm -> relu -> cos"] == 0.7


def test_a_module_includes_its_children_and_its_backward():
    tables = make_tables([("a", *diamond())])
    expected = {"(step)": 20, "body": 14, "body.first": 10, "body.second": 4, "head": 3}
    assert list(column(tables, "modules", "time_s").items()) == list(expected.items())
    assert column(tables, "modules", "own_s") == expected | {"(step)": 3, "body": 0}
    assert column(tables, "modules", "backward_s")["body"] == 2
    assert tables["calls"] == []


@pytest.mark.parametrize(
    ("include", "exclude", "expected"),
    [
        ("^body", None, {"mm": 8 / 14, "relu": 4 / 14, "add": 2 / 14}),
        (["^body", "^cos$"], ["first", "nothing"], {"relu": 4 / 6, "cos": 2 / 6}),
        (None, "add|head", {"mm": 8 / 12, "relu": 4 / 12}),
        ("absent", None, {}),
    ],
)
def test_filters_match_types_and_modules_and_shares_are_of_what_passes(include, exclude, expected):
    assert column(make_tables([("a", *diamond())], Filter.of(include, exclude)), "operators", "share") == expected


@pytest.mark.parametrize("pattern", ["(", 3, ["a", None]])
def test_a_bad_filter_is_refused(pattern):
    with pytest.raises(InputError, match="regular expression"):
        Filter.of(pattern)


@given(problems(), problems())
def test_every_table_counts_every_operator_once(first, second):
    tables = make_tables([("a", *first), ("b", *second)])
    for name in ("operators", *CHAINS):
        assert sum(column(tables, name, "count").values()) == len(first[0].operators)
        assert [sum(column(tables, name, "share", model).values()) for model in ("a", MEAN)] == pytest.approx([1, 1])
    assert all(row["share"] <= row["chain_share"] <= 1 for name in CHAINS for row in tables[name])


def test_the_files_hold_the_tables(tmp_path):
    tables = make_tables([("a, with a comma", *diamond())])
    write_tables(tmp_path, tables)
    for name, rows in tables.items():
        read = list(csv.DictReader((tmp_path / f"{name}.csv").read_text().splitlines()))
        assert [(list(row), float(row["time_s"])) for row in read] == [(list(row), row["time_s"]) for row in rows]
    assert json.loads((tmp_path / "modules.json").read_text()) == tables["modules"]
    assert (tmp_path / "modules.csv").read_text().splitlines()[-1].endswith(",sin:1 cos:1")


def test_the_tables_need_no_torch():
    program = "import sys, lowtide.analysis.profile.tables; assert not {'torch', 'pandas'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", program], check=True)
