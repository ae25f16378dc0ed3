import os
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowtide.child import Child, NoAnswer

forked_and_fresh = pytest.mark.parametrize("environment", [None, {}], ids=["forked", "fresh"])


def has_ended(pid):
    for _ in range(3000):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.01)
    return False


def start_a_sleeper():
    return subprocess.Popen(["sleep", "600"]).pid


def crash_and_leave_a_fork():
    if not os.fork():
        time.sleep(600)
    os._exit(7)


@settings(max_examples=10)
@given(st.lists(st.tuples(st.binary(max_size=4), st.integers(0, 10**6)), max_size=4))
def test_one_child_answers_each_call_whatever_its_size(calls):
    with Child(lambda data, times: data * times) as child:
        assert [child.ask(*call).answer() for call in calls] == [data * times for data, times in calls]


def test_a_fresh_child_has_its_own_environment():
    with Child(os.getenv, environment={"LOWTIDE_TEST": "set"}) as child:
        assert child.ask("LOWTIDE_TEST").answer() == "set"


@forked_and_fresh
@pytest.mark.parametrize(
    ("work", "cause"),
    [
        (partial(int, "x"), "ended with status 1"),
        (partial(sys.exit, 3), "ended with status 3"),
        (partial(signal.raise_signal, signal.SIGKILL), "out of memory"),
        (partial(signal.raise_signal, signal.SIGTERM), "signal 15"),
        (crash_and_leave_a_fork, "ended with status 7"),
    ],
)
def test_a_child_that_gives_no_answer_gives_a_cause(tmp_path, environment, work, cause):
    with Child(work, [tmp_path], environment) as child, pytest.raises(NoAnswer, match=cause):
        child.ask().answer(60)


def test_the_last_words_are_those_of_the_error(tmp_path):
    with Child(int, [tmp_path], {}) as child, pytest.raises(NoAnswer, match="ValueError: invalid literal"):
        child.ask("x").answer()


@pytest.mark.parametrize("timeout_s", [0, 0.01])
def test_a_late_child_is_given_up(timeout_s):
    with Child(time.sleep) as child, pytest.raises(NoAnswer, match="ran out of time"):
        child.ask(600).answer(timeout_s)


@forked_and_fresh
def test_what_a_child_started_ends_with_it(environment):
    with Child(start_a_sleeper, environment=environment) as child:
        sleeper = child.ask().answer()
    assert has_ended(sleeper)


@forked_and_fresh
def test_children_end_and_tidy_up_when_their_caller_is_killed(tmp_path, environment):
    (folder := tmp_path / "work").mkdir()
    kept = []

    def call():
        kept.extend(Child(os.getpid, [folder], environment) for _ in range(2))
        return [child.ask().answer() for child in kept]

    with Child(call) as caller:
        orphans = caller.ask().answer()
    assert all(map(has_ended, orphans)) and not folder.exists()
