from numba.core import caching

from lowtide.solve import compiled


def test_the_solvers_clock_stands_still_while_a_kernel_is_loaded(monkeypatch):
    monkeypatch.setattr(caching.FunctionCache, "load_overload", lambda *_: (compiled.clock_s(), compiled.clock_s()))
    first_s, second_s = object.__new__(compiled._Cache).load_overload(None, None)
    assert first_s == second_s <= compiled.clock_s()
