"""Compiles a function with Inductor, for tensors whose sizes are symbols. It has all the private APIs that this takes.

Dynamo is left out: a form has no Python state to guard. Inductor keeps the compiled code on disk.
"""

import logging
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

_OPTIONS = {
    "emulate_precision_casts": True,  # or a cast to 16 bits and back would be dropped
    "comprehensive_padding": False,  # results must be as large as the plan says
    "compile_threads": 1,  # no pool of processes stays behind
    "size_asserts": False,
    "pattern_matcher": False,  # its patterns are for products, and take seconds to prepare
    "triton.autotune_pointwise": False,  # tuning copies operands
}


class Compiled(NamedTuple):
    function: Callable[..., Sequence[Tensor]]
    """It takes the values of the symbols, and then the tensors."""
    accepts: Callable[[Sequence[int]], bool]
    """Whether the code is right for these values of the symbols."""


def compile_symbolic(
    function: Callable[[Sequence[Any], Sequence[Tensor]], Sequence[Tensor]],
    hints: Sequence[int],
    tensors_for: Callable[[Sequence[Any]], Sequence[Tensor]],
) -> Compiled:
    """`hints` are the present values of the symbols, and `tensors_for` makes empty operands from the symbols."""
    with ThreadPoolExecutor(1) as pool, warnings.catch_warnings():  # a new thread is in none of the step's modes
        warnings.simplefilter("ignore")
        return pool.submit(_compile, function, hints, tensors_for).result()


def _compile(function: Any, hints: Sequence[int], tensors_for: Any) -> Compiled:
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # on import it says that there is no GPU
    from torch._dynamo.source import ConstantSource
    from torch._guards import TracingContext, tracing
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    shapes, symbols = ShapeEnv(), list[Any]()
    for at, hint in enumerate(hints):
        symbol = shapes.create_symbol(hint, source := ConstantSource(f"size{at}"), DimDynamic.DYNAMIC)
        symbols.append(shapes.create_symintnode(symbol, hint=hint, source=source))
    mode = FakeTensorMode(shape_env=shapes)
    with torch.no_grad(), config.patch(_OPTIONS), tracing(TracingContext(mode)):
        with mode:
            inputs = [*symbols, *tensors_for(symbols)]
            graph = make_fx(lambda *given: function(given[: len(hints)], given[len(hints) :]))(*inputs)
        compiled: Any = compile_fx(graph, inputs)
    guards = compile(shapes.produce_guards_expression(symbols) or "True", "<guards>", "eval")
    return Compiled(compiled, lambda values: ShapeEnv.evaluate_guards_expression(shapes, guards, values))  # type: ignore[arg-type]
