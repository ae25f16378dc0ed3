import re
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from lowtide.report.draw import MAX_EDGES, MAX_GROUPS, dot, write_drawing
from tests.graphs import Builder, training_chain

needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")


def nodes_and_edges(text):
    return re.findall(r'^  n\d+ \[label="(.*)", fill', text, re.M), re.findall(r"n(\d+) -> n(\d+)", text)


def test_a_small_graph_has_a_node_for_each_operator_and_an_edge_for_each_read():
    builder = Builder()
    (first,) = builder.run(sizes=[64])
    (second,) = builder.run([first], [64])
    builder.run([first, second])
    nodes, edges = nodes_and_edges(dot(builder.finish()[0]))
    assert (len(nodes), edges) == (3, [("0", "1"), ("0", "2"), ("1", "2")])


def test_a_large_graph_is_grouped_by_the_finest_modules_that_are_few_enough():
    builder, flowing = Builder(), ()
    for at in range(1000):
        flowing = builder.run(flowing, [64], module=f"layers.{at // 100}.part{at % 100}")
    nodes, edges = nodes_and_edges(dot(builder.finish()[0]))
    assert [label.split("\\n")[:2] for label in nodes] == [[f"layers.{at}", "100 operators"] for at in range(10)]
    assert len(edges) == 9


def test_a_dense_graph_with_no_modules_is_cut_down_and_says_so():
    builder = Builder()
    for at in range(3 * MAX_GROUPS):
        builder.run(range(0, at, 7), [64])
    text = dot(builder.finish()[0])
    assert tuple(map(len, nodes_and_edges(text))) == (MAX_GROUPS, MAX_EDGES)
    assert f"the heaviest {MAX_EDGES} of" in text


@needs_dot
def test_names_are_drawn_as_they_are_written(tmp_path):
    names = ['a"]; b -> c ["', "ends in \\", "\\N \\G &lt; <b>{x|y}</b>", "größe"]
    graph = training_chain(1)[0]
    renamed = tuple(replace(op, name=name) for op, name in zip(graph.operators, names, strict=True))
    write_drawing(tmp_path / "graph.svg", replace(graph, operators=renamed, name="bell\a\ud800"))
    shown = {each.text for each in ElementTree.parse(tmp_path / "graph.svg").iter("{http://www.w3.org/2000/svg}text")}
    assert shown >= {*names, "bell??"}


@needs_dot
@pytest.mark.parametrize(("name", "magic"), [("new/graph.PNG", b"\x89PNG"), ("graph.pdf", b"%PDF")])
def test_the_suffix_chooses_the_format(tmp_path, name, magic):
    write_drawing(tmp_path / name, training_chain(1)[0])
    assert [path.read_bytes()[:4] for path in (tmp_path / name).parent.iterdir()] == [magic]
