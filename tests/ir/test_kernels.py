import pytest
import torch

from lowtide.ir.kernels import WRITERS
from lowtide.ir.tensors import find_operator
from lowtide.measure.allocations import traced
from lowtide.measure.profile import ProfileSettings, profile
from lowtide.planning.recording import record
from lowtide.rewrite.overwrites import overwritable


def arguments_for(operator, dtype):
    def made(argument):
        kind = str(argument.type)
        if kind == "Tensor":
            return torch.rand(37, 531) > 0.5 if argument.name == "mask" else torch.randn(37, 531, dtype=dtype)
        return dtype if argument.name == "input_dtype" else {"int": 1, "bool": False}.get(kind, 0.7)

    needed = [each for each in operator._schema.arguments if not each.has_default_value() or each.name == "min"]
    return [made(each) for each in needed]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("target", WRITERS)
def test_writing_over_an_input_keeps_the_bits_and_needs_no_copy(target, dtype):
    operator, writer = find_operator(target), find_operator(WRITERS[target])
    args = arguments_for(operator, dtype)
    expected, plain = traced(lambda: operator(*args))
    (recorded,) = record(operator, (), args, {}).operators
    donors = [at for at in overwritable(target, recorded.call, "cpu") if torch.is_tensor(args[at])]
    assert donors
    for at in donors:
        copies = [item.clone() if torch.is_tensor(item) else item for item in args]
        last = writer._schema.arguments[-1]
        named = {last.name: copies[at]} if last.is_out else {}
        _, allocations = traced(lambda copies=copies, named=named: writer(*copies, **named))
        torch.testing.assert_close(copies[at], expected, rtol=0, atol=0, equal_nan=True)
        assert sum(a.size_bytes for a in allocations) <= sum(a.size_bytes for a in plain) - expected.nbytes


def test_the_gradient_of_a_layer_norm_is_recorded_with_its_real_layout():
    norm, x = torch.nn.LayerNorm(8), torch.randn(8, 5, 3).permute(2, 1, 0).requires_grad_()
    graph, known = record(lambda x: torch.autograd.grad(norm(x * 2), x, x.detach()), (norm,), (x,), {}), {}
    profile(graph, ProfileSettings(transfers=False), known)
    assert any("layer_norm_backward" in key for key in known)
    assert not any(found.real_results for found in known.values())


def flops_of(model, *args):
    with torch.no_grad():
        return sum(operator.flops for operator in record(model, (model,), args, {}).operators)


def test_fused_layers_count_the_work_of_their_products():
    assert flops_of(torch.nn.LSTM(16, 8), torch.ones(5, 3, 16)) == 2 * 15 * 4 * 8 * (16 + 8)
    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
    assert flops_of(layer, torch.ones(3, 10, 32)) == 2 * 30 * (4 * 32 * 32 + 2 * 32 * 64) + 4 * 30 * 10 * 32


def test_the_backward_of_a_view_belongs_to_the_module_that_took_it():
    class First(torch.nn.Module):
        def forward(self, x):
            return x[0]

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), First())
    graph = record(lambda x: model(x).sum().backward(), (model,), (torch.ones(2, 4),), {})
    assert [each.module for each in graph.operators if "select_backward" in each.target] == ["1"]
