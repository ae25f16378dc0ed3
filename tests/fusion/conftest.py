import math

import pytest

from lowtide.fusion import kernel
from lowtide.fusion.inductor import Compiled


@pytest.fixture
def forced(monkeypatch):
    """Every run is fused, whether or not that is faster. Returns `optimize`'s options."""
    monkeypatch.setattr("lowtide.rewrite.fusion._WORTH_COMPILING_S", -math.inf)
    monkeypatch.setattr("lowtide.planning.fusion._failures", lambda *_: [])
    return {"exact": False, "timeout": 0.05}


@pytest.fixture
def uncompiled(monkeypatch):
    """Forms run as the PyTorch that they are written in, since each takes Inductor seconds."""

    def as_it_is(function, hints, _):
        return Compiled(lambda *given: function(given[: len(hints)], given[len(hints) :]), lambda _: True)

    monkeypatch.setattr(kernel, "compile_symbolic", as_it_is)
    monkeypatch.setattr(kernel, "COMPILED", type(kernel.COMPILED)(list))
    kernel._function_for.cache_clear()
    yield
    kernel._function_for.cache_clear()
