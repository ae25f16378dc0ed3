import itertools
import random
import subprocess
import sys
import time

import pyomo.environ as pyo
import pytest

from lowtide.core.errors import InputError
from lowtide.solve.ilp import backend
from lowtide.solve.ilp.backend import Status, require_solver, size_unit, solve, to_units
from lowtide.solve.limits import Limits

every_solver = pytest.mark.parametrize("solver", ["glpk", "highs", "appsi_highs"])
WEIGHTS, WORTH = [5, 4, 3, 7], [10, 7, 5, 12]


def knapsack(least_worth=0):
    model = pyo.ConcreteModel()
    model.take = pyo.Var(range(4), domain=pyo.Binary)
    model.unused = pyo.Var(bounds=(2, 5))
    worth = sum(WORTH[at] * model.take[at] for at in range(4))
    model.fits = pyo.Constraint(expr=sum(WEIGHTS[at] * model.take[at] for at in range(4)) <= 10)
    model.pays = pyo.Constraint(expr=worth >= least_worth)
    model.cost = pyo.Objective(expr=100 - worth)
    return model


@every_solver
def test_a_solver_finds_the_best_knapsack(solver):
    choices = [take for take in itertools.product((0, 1), repeat=4) if sum(itertools.compress(WEIGHTS, take)) <= 10]
    best = max(sum(itertools.compress(WORTH, take)) for take in choices)
    outcome = solve(knapsack, Limits.after(30, solver), 0)
    assert outcome.status is Status.OPTIMAL
    assert outcome.objective == pytest.approx(100 - best) == outcome.bound
    assert sum(WORTH[at] * taken for at, taken in outcome.values["take"].items()) == best
    assert outcome.values["unused"] == {None: 2}


@every_solver
def test_the_relaxation_takes_a_fraction_of_an_item(solver):
    outcome = solve(knapsack, Limits.after(30, solver), 0, relax=True)
    assert outcome.bound == pytest.approx(100 - 17 - 12 / 7)
    assert outcome.values["take"][3] == pytest.approx(1 / 7)


@every_solver
@pytest.mark.parametrize("least_worth", [18, 50])
def test_an_impossible_model_is_infeasible(solver, least_worth):
    outcome = solve(lambda: knapsack(least_worth), Limits.after(30, solver), 0)
    assert (outcome.status, outcome.values) == (Status.INFEASIBLE, {})


@pytest.mark.parametrize("solver", ["glpk", "highs"])
def test_a_solver_stopped_by_its_limit_claims_no_optimum_and_stops_there_again(solver):
    def market_split():
        rng, model = random.Random(0), pyo.ConcreteModel()
        model.take = pyo.Var(range(50), domain=pyo.Binary)
        model.miss = pyo.Var(range(6), domain=pyo.NonNegativeReals)
        model.rows = pyo.ConstraintList()
        for row in range(6):
            model.rows.add(sum(rng.randrange(100) * model.take[at] for at in range(50)) + model.miss[row] == 1200)
        model.cost = pyo.Objective(expr=sum(model.miss.values()))
        return model

    outcome = solve(market_split, Limits.after(0.5, solver), 0)
    assert outcome.status in (Status.FEASIBLE, Status.UNKNOWN)
    assert not outcome.solved or outcome.bound < outcome.objective
    assert solve(market_split, Limits.after(0.5, solver), 0) == outcome


def test_a_model_that_is_never_built_is_given_up_and_reported(monkeypatch):
    monkeypatch.setattr(backend, "GRACE_S", 0)
    assert solve(lambda: time.sleep(3600), limits := Limits.after(0.02, "glpk"), 0).status is Status.UNKNOWN
    assert limits.account.was_stopped


def test_an_error_while_building_reaches_the_caller():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        solve(lambda: 1 / 0, Limits.after(30, "glpk"), 0)


def test_a_mistyped_solver_is_refused_with_the_installed_ones():
    with pytest.raises(InputError, match=r"'glkp'.*glpk, .*highs"):
        require_solver("glkp")


def test_a_missing_wheel_is_refused_with_the_install_command(monkeypatch):
    monkeypatch.setattr(backend, "find_spec", lambda package: None)
    with pytest.raises(InputError, match=r"pip install 'pyomo>=[\d.]+' 'swiglpk>=5'$"):
        require_solver.__wrapped__("glpk")


@pytest.mark.parametrize("name", backend._PROGRAMS)
def test_a_missing_solver_program_is_refused_with_the_install_command(monkeypatch, name):
    monkeypatch.setattr(backend, "_pyomo_finds", lambda name: False)
    with pytest.raises(InputError, match=rf"'{name}' is not installed.*un: .*(pip|conda) install"):
        require_solver.__wrapped__(name)


def test_placing_plans_does_not_import_pyomo():
    code = "import sys, lowtide.solve.address, lowtide.solve.ilp.backend; sys.exit('pyomo' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_units_are_exact_when_they_can_be_and_few_otherwise():
    assert size_unit([128, 192, 0]) == 64
    sizes = [3, 2**40 + 1, 2**39]
    units = [to_units(size, size_unit(sizes)) for size in sizes]
    assert units[0] == 1
    assert 9_990 <= sum(units) <= 10_003
