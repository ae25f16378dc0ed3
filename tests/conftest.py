import gc
import signal

import pytest
from hypothesis import HealthCheck, settings

from lowtide import private
from lowtide.formats.files import cache_folder

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=50, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_sessionstart():
    """A shell's background job starts with Ctrl-C ignored, and some tests press it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup():
    """A collection that walked all the libraries imported so far would take half a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["compiled", "python"])
def either_tracker(request, monkeypatch):
    """Runs a test a second time as on a machine with no compiler."""
    if request.param == "python":
        if not private.CAN_SWAP_DATA:
            pytest.skip("this PyTorch needs the compiled tracker")
        monkeypatch.setattr("lowtide.capture.loading._has_compiled_tracker", lambda: False)


@pytest.fixture
def no_search_pays(monkeypatch):
    """A step gets a quick plan wherever one fits, however small it is."""
    monkeypatch.setattr("lowtide.planning.payoff.Payoff.is_free", lambda *_, **__: False)
    monkeypatch.setattr("lowtide.planning.payoff.Payoff.pays", lambda *_: False)


@pytest.fixture(autouse=True)
def machine_seems_idle(monkeypatch):
    """Other tests run beside this one."""
    monkeypatch.setattr("lowtide.measure.profile.is_busy", lambda _: False)


@pytest.fixture(autouse=True, scope="session")
def plans_start_unknown(tmp_path_factory):
    """Stored plans go to a new folder. Compiled code stays cached, since it is keyed by its source."""
    folder = tmp_path_factory.mktemp("cache")
    for purpose in ("kernels", "allocator", "tracker"):
        cache_folder(purpose).mkdir(parents=True, exist_ok=True)
        (folder / purpose).symlink_to(cache_folder(purpose))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOWTIDE_CACHE", str(folder))
        yield
