import os
from pathlib import Path

import pytest

from harness.ranks import cuda_devices

TESTS = Path(__file__).parent
# For the ranks and the scripts that tests start.
os.environ["PYTHONPATH"] = os.pathsep.join(
    [str(TESTS), *(os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path)]
)
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--real-devices", action="store_true", help="run only the cases on CUDA devices")


def pytest_collection_modifyitems(config, items):
    def on_cuda(item):
        return getattr(item, "callspec", None) is not None and item.callspec.params.get("device") == "cuda"

    if config.getoption("--real-devices"):
        if not cuda_devices():
            raise pytest.UsageError("--real-devices: torch finds no CUDA device")
        items[:] = filter(on_cuda, items)
    elif not cuda_devices():
        items[:] = [item for item in items if not on_cuda(item)]
