import pytest
import torch

from lowtide.capture.calls import find_operator
from lowtide.capture.kernels import WRITERS, overwritable
from lowtide.measure.allocations import traced


def arguments_for(operator, dtype):
    def made(argument):
        kind = str(argument.type)
        if kind == "Tensor":
            return torch.rand(37, 531) > 0.5 if argument.name == "mask" else torch.randn(37, 531, dtype=dtype)
        return dtype if argument.name == "input_dtype" else {"int": 1, "bool": False}.get(kind, 0.75)

    needed = [each for each in operator._schema.arguments if not each.has_default_value() or each.name == "min"]
    return [made(each) for each in needed]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("target", WRITERS)
def test_writing_over_an_input_keeps_the_bits_and_needs_no_copy(target, dtype):
    operator, writer = find_operator(target), find_operator(WRITERS[target])
    args = arguments_for(operator, dtype)
    expected, plain = traced(lambda: operator(*args))
    donors = [at for at in overwritable(operator, args, torch.device("cpu")) if torch.is_tensor(args[at])]
    assert donors
    for at in donors:
        copies = [item.clone() if torch.is_tensor(item) else item for item in args]
        last = writer._schema.arguments[-1]
        named = {last.name: copies[at]} if last.is_out else {}
        _, allocations = traced(lambda copies=copies, named=named: writer(*copies, **named))
        torch.testing.assert_close(copies[at], expected, rtol=0, atol=0, equal_nan=True)
        assert sum(a.size_bytes for a in allocations) <= sum(a.size_bytes for a in plain) - expected.nbytes
