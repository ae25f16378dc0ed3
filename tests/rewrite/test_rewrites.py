"""Each pass keeps a graph valid, and does what it is for. That the bits stay eager's is tested by running loops."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from lowtide.core.errors import InputError
from lowtide.core.graph import Operator, Storage
from lowtide.planning.recording import record
from lowtide.rewrite.editor import Editor
from tests.graphs import problems


@given(problem=problems(), data=st.data())
def test_an_inserted_operator_leaves_all_others_and_their_order_as_they_were(problem, data):
    graph, _ = problem
    chosen, editor = data.draw(st.sampled_from(graph.operators)), Editor(graph)
    extra = Operator(f"{chosen.name}/extra", makes=(editor.new_value(Storage(64)),))
    editor.replace(chosen.name, extra, chosen)
    edited = editor.finish()

    def by_name(graph):
        names = [operator.name for operator in graph.operators]
        return [
            replace(operator, after=tuple(names[at] for at in operator.after if names[at] != extra.name))
            for operator in graph.operators
            if operator.name != extra.name
        ]

    assert by_name(edited) == by_name(graph)
    assert (len(edited.operators), edited.storages[-1].added) == (len(graph.operators) + 1, True)


def test_an_edit_that_breaks_the_graph_is_refused():
    graph = record(lambda x: x.sin().cos(), (), (torch.ones(4),), {})
    editor = Editor(graph)
    editor.reorder([operator.name for operator in reversed(graph.operators)])
    with pytest.raises(InputError, match="does not exist at that point"):
        editor.finish()


def test_a_convolutions_backward_is_split_and_its_work_is_shared_out():
    model, x = nn.Conv2d(2, 3, 3), torch.ones(1, 2, 5, 5, requires_grad=True)
    graph = record(lambda: model(x).sum().backward(), (model,), (), {})
    parts = [
        (op.name.partition("/")[2], len(op.makes), op.flops) for op in graph.operators if "n_backward" in op.target
    ]
    assert parts == [("input", 1, 2 * 27 * 18), ("weight", 2, 2 * 27 * 18)]


def test_dropout_draws_one_byte_an_element_and_reads_no_template():
    graph = record(lambda x: functional.dropout(x, 0.5), (), (torch.ones(256),), {})
    (draw,) = (operator for operator in graph.operators if operator.random)
    assert [graph.sizes_bytes[value] for value in draw.reads] == [256]
    assert not any(operator.reads for operator in graph.operators if "empty" in operator.target)


def test_a_result_may_overwrite_a_temporary_but_no_input_and_no_other_layout():
    graph = record(lambda x: (x.sin().cos().t() + x).sum(), (), (torch.ones(4, 4),), {})
    sine, cosine, _, _ = graph.operators
    assert (sine.overwrites, cosine.overwrites) == (None, sine.makes[0])


def test_a_weights_gradient_may_wait_past_the_sum_at_a_residual_connection():
    layers = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(3))

    def step(x):
        for layer in layers:
            x = layer(x.tanh()) + x
        (x * x.detach()).sum().backward()

    graph = record(step, [layers], (torch.ones(2, 8),), {})
    written = {old for operator in graph.operators for old, _ in operator.writes}
    products = [operator for operator in graph.operators if operator.target == "aten.mm.default"]
    sums = [
        each
        for each in graph.operators
        if each.target == "aten.add.Tensor" and graph.storages[graph.values[each.makes[0]]].added
    ]
    assert sums and all(written.isdisjoint(product.reads) for product in products)
