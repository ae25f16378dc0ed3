import pytest

from lowtide.core.errors import InputError
from lowtide.core.graph import Graph, Operator, Storage


@pytest.mark.parametrize(
    ("values", "operators", "fault"),
    [
        ((0, 1), [Operator("a", reads=(1,)), Operator("b", makes=(1,))], "does not exist at that point"),
        ((0, 1), [Operator("a", makes=(1,)), Operator("a")], "name of an earlier operator"),
        ((0, 1), [Operator("a", makes=(1,)), Operator("b", makes=(1,))], "made before"),
        ((0, 0), [Operator("a", makes=(1,))], "already in use"),
        ((0, 0), [Operator("a", reads=(0,), writes=((0, 1),))], "must be marked `once`"),
        ((0, 1), [Operator("a", reads=(0,), makes=(1,), overwrites=0)], "state or an input"),
        ((0, 1), [Operator("a", after=(0,))], "not listed before it"),
        ((0, 7), [], "storage 7"),
    ],
)
def test_a_graph_whose_own_order_cannot_run_is_refused(values, operators, fault):
    with pytest.raises(InputError, match=fault):
        Graph((Storage(8), Storage(8)), values, tuple(operators))
