import pytest
import torchvision

from lowtide.core.budget import Budget
from lowtide.core.costs import estimate
from lowtide.core.errors import InputError
from lowtide.core.graph import Role
from lowtide.measure.profile import Settings, profile
from lowtide.solve.limits import Limits
from lowtide.solve.planner import make_plan
from lowtide.zoo.load import load
from lowtide.zoo.spec import Case, find_spec, known_specs, parse_spec
from lowtide.zoo.verify import verify


def weight_bytes(graph):
    return sum(storage.size_bytes for storage in graph.storages if storage.role is Role.PARAMETER)


@pytest.mark.parametrize("name", known_specs())
def test_each_model_is_captured_and_inference_keeps_no_gradient(name):
    graph = load(find_spec(name), Case("eval"))
    assert weight_bytes(graph) > 2**20
    assert Role.GRADIENT not in {storage.role for storage in graph.storages}


def test_weights_are_counted_as_the_real_model_has_them():
    real_bytes = sum(parameter.nbytes for parameter in torchvision.models.resnet18().parameters())
    assert weight_bytes(load(find_spec("resnet"), Case(dtype="bfloat16"))) == real_bytes // 2
    # GPT-2's published 124,439,808 parameters, with the head tied to the embedding.
    assert weight_bytes(load(find_spec("gpt2"), Case(seq_len=8))) == 4 * 124_439_808


def test_alexnet_updates_its_largest_weight_last_and_alone():
    graph = load(find_spec("alexnet"), Case(batch_size=32))
    plan = make_plan(graph, estimate(graph), Budget(), Limits.after(10))
    # Unavoidable: the weights, the input, and the gradient of the 9216 x 4096 layer.
    floor_bytes = 4 * (61_100_840 + 32 * 3 * 224 * 224 + 9216 * 4096)
    assert floor_bytes < plan.order_bound_bytes <= plan.peak_bytes <= plan.arena_peak_bytes <= 399 * 2**20


def test_a_stored_plan_is_verified_beside_eager_or_marked_not_run():
    spec, case = find_spec("transformer"), Case(batch_size=2)
    graph = load(spec, case)
    costs = profile(graph, Settings())
    plans = {"low": make_plan(graph, costs, Budget(lowest=True), Limits.after(1), spill=True)}
    (verdict,) = verify(spec, case, graph, costs, plans, max_bytes=2**30, max_step_s=60).values()
    assert (verdict.status, verdict.reason) == ("SUCCESS", "")
    assert abs(verdict.measured_peak_bytes - plans["low"].arena_peak_bytes) < 24 * 2**20
    assert verify(spec, case, graph, costs, plans, max_bytes=1, max_step_s=60)["low"].status == "not run"


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"torchvison": "alexnet"}, "Did you mean 'torchvision'"),
        ({"torchvision": "alexnet", "factory": "a:b"}, "exactly one"),
        ({"torchvision": "alexnet", "inputs": [["bacth", 3]]}, "bacth"),
        ({"transformers": "gpt2"}, "needs `seq_len`"),
        ({"torchvision": "alexnt"}, "Did you mean 'alexnet'"),
        ({"factory": "no_such_module:make"}, "no_such_module"),
        ({"transformers": "gpt2", "seq_len": 5000}, "too few"),
    ],
)
def test_a_mistake_in_a_models_config_is_named(given, cause):
    with pytest.raises(InputError, match=cause):
        load(parse_spec("mine", given), Case())
