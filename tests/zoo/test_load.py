import re
from functools import partial

import pytest
import torchvision

from lowtide.core.budget import Budget
from lowtide.core.costs import estimate
from lowtide.core.errors import InputError
from lowtide.core.graph import Role
from lowtide.measure.profile import ProfileSettings, profile
from lowtide.planning.plan import plan
from lowtide.planning.request import PlanRequest, Target
from lowtide.planning.tiled_costs import costs_from_whole
from lowtide.solve.budgets import make_plan
from lowtide.solve.limits import Limits
from lowtide.solve.remat import Levers
from lowtide.zoo import verify
from lowtide.zoo.build import build
from lowtide.zoo.load import load
from lowtide.zoo.spec import Case, find_spec, known_specs, parse_spec


def has_no_data(tensor):
    with pytest.raises(RuntimeError, match="has no data"):
        tensor.data_ptr()
    return True


def weight_bytes(graph):
    return sum(storage.size_bytes for storage in graph.storages if storage.role is Role.PARAMETER)


@pytest.mark.parametrize("name", ["bert", "conformer", "efficientnet", "googlenet", "mobilenetv1", "ssd", "vit"])
def test_inference_is_captured_and_keeps_no_gradient(name):
    graph = load(find_spec(name), Case("eval"))
    assert weight_bytes(graph) > 2**20
    assert Role.GRADIENT not in {storage.role for storage in graph.storages}


@pytest.mark.parametrize("name", known_specs())
def test_each_model_is_built_with_its_published_size_and_no_weights(name):
    parameters = list(build(find_spec(name), Case("eval"), weights=False).state[0].parameters())
    assert all(map(has_no_data, parameters))
    published = {"mobilenetv1": 4.2e6, "llama": 6.74e9, "opt-350m": 331e6, "ssd": 35.6e6}.get(name)
    if size := published is None and re.fullmatch(r"opt-([\d_]+)([mb])", name):
        published = float(size[1].replace("_", ".")) * {"m": 1e6, "b": 1e9}[size[2]]
    if published:
        assert sum(parameter.numel() for parameter in parameters) == pytest.approx(published, rel=0.02)


def test_a_constructor_that_reads_tensor_values_still_allocates_no_weights(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "reads_values.py").write_text(
        "import torch\n"
        "def make(batch_size):\n"
        "    layers = [torch.nn.Linear(8, 8) for _ in range(int(torch.tensor(3).item()))]\n"
        "    layers[2].weight = layers[0].weight\n"
        "    return torch.nn.Sequential(*layers), torch.randn(batch_size, 8)\n"
    )
    spec = find_spec("reads_values:make")
    assert all(map(has_no_data, build(spec, Case(), False).state[0].parameters()))
    assert weight_bytes(load(spec, Case())) == 4 * (2 * 64 + 3 * 8)


def test_weights_are_counted_as_the_real_model_has_them():
    real_bytes = sum(parameter.nbytes for parameter in torchvision.models.resnet18().parameters())
    assert weight_bytes(load(find_spec("resnet"), Case(dtype="bfloat16"))) == real_bytes // 2
    # GPT-2's published 124,439,808 parameters, with the head tied to the embedding.
    assert weight_bytes(load(find_spec("gpt2"), Case(seq_len=8))) == 4 * 124_439_808


def test_alexnet_updates_its_largest_weight_last_and_alone():
    graph = load(find_spec("alexnet"), Case(batch_size=32))
    found = make_plan(graph, estimate(graph), Budget(), Limits.after(10))
    # Unavoidable: the weights, the input, and the gradient of the 9216 x 4096 layer.
    floor_bytes = 4 * (61_100_840 + 32 * 3 * 224 * 224 + 9216 * 4096)
    assert floor_bytes < found.order_bound_bytes <= found.peak_bytes <= found.arena_peak_bytes <= 399 * 2**20


def test_a_stored_plan_is_verified_beside_eager_or_marked_not_run():
    spec, case = find_spec("transformer"), Case(batch_size=2)
    graph = load(spec, case)
    costs = profile(graph, ProfileSettings())
    costs_of = partial(costs_from_whole, graph, costs)
    plans = {
        "low": plan(graph, Target(), PlanRequest(Budget(lowest=True), Limits.after(1), Levers(spill=True)), costs_of)
    }
    runs, allocator = verify.verify(spec, case, plans, verify.VerifySettings(max_step_s=60, allocator=True))
    assert (runs["low"].status, runs["low"].reason) == ("SUCCESS", None)
    assert abs(runs["low"].measured_peak_bytes - plans["low"].plan.arena_peak_bytes) < 24 * 2**20
    # Eager allocates every gradient; the plan has them in its arena.
    assert allocator["eager"]["peak_reserved_bytes"] > weight_bytes(graph) > allocator["low"]["peak_reserved_bytes"]
    for other, settings in (
        (case, verify.VerifySettings(max_bytes=1)),
        (Case(ranks=2), verify.VerifySettings(max_step_s=60)),
    ):
        assert verify.verify(spec, other, plans, settings)[0]["low"].status == "not run"


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"torchvison": "alexnet"}, "Did you mean 'torchvision'"),
        ({"torchvision": "alexnet", "factory": "a:b"}, "exactly one"),
        ({"torchvision": "alexnet", "inputs": [["bacth", 3]]}, "bacth"),
        ({"torchvision": "alexnet", "inputs": [["batch", "seq"]]}, "needs `seq_len`"),
        ({"torchvision": "alexnet", "inputs": [["batch", 5, 224, 224]]}, "cannot run mine on its inputs"),
        ({"torchvision": "alexnet", "options": {"classes": 3}}, "cannot build mine.*classes"),
        ({"torchvision": "alexnet", "requires": ["no_such_package"]}, "install no_such_package"),
        ({"torchvision": "alexnet", "head": "none"}, "only to a `transformers` model"),
        ({"torchvision": "alexnt"}, "Did you mean 'alexnet'"),
        ({"factory": "no_such_module:make"}, "no_such_module"),
        ({"transformers": "gpt2", "seq_len": 5000}, "too few"),
    ],
)
def test_a_mistake_in_a_models_config_is_named(given, cause):
    with pytest.raises(InputError, match=cause):
        load(parse_spec("mine", given), Case())
