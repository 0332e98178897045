import gc
import os
import signal

os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # a thread that spins while another test has its core makes a run crawl

import pytest
import torch
from hypothesis import HealthCheck, settings

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
torch.set_num_threads(1)
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, the runs that tests hang up on would ignore it
settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests that are marked as slow")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_runtest_setup(item):
    torch.manual_seed(0)  # so that no test depends on those before it
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def pytest_collection_finish():
    """A full collection would walk all that PyTorch and the simulators have defined, a fifth of a second each time."""
    gc.freeze()
    gc.set_threshold(20_000)
    gc.get_freeze_count = lambda: 1  # real-time loops ask whether there are any, and counting walks them all


@pytest.fixture(autouse=True, scope="module")
def with_the_latest_imports_frozen():
    """Likewise for the exporter and the other libraries that are imported when they are used."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def without_waiting_for_the_disk(monkeypatch):
    """Only a power cut could tell, and a short run would wait a hundred times. Other processes still do."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
