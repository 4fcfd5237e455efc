import importlib.util
import os
from pathlib import Path

import pytest

pytest_plugins = ["harness.gpu_plugin", "harness.quick_plugin"]

TESTS = Path(__file__).parent
# For the ranks and the scripts that tests start.
os.environ["PYTHONPATH"] = os.pathsep.join(
    [str(TESTS), *(os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path)]
)
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of hundreds of processes would compile the package again
# `make test-gpu` uses whatever is installed.
collect_ignore = [] if importlib.util.find_spec("hypothesis") else ["normalization/test_generated.py"]


@pytest.fixture
def broken_habana(tmp_path):
    """Variables under which Habana's package is installed, on a machine without its runtime."""
    package, metadata = tmp_path / "site/habana_frameworks", tmp_path / "site/habana_torch_plugin-1.20.dist-info"
    for folder in (package / "torch", metadata):
        folder.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "torch/__init__.py").write_text("raise OSError('libhl_logger.so: cannot open shared object file')")
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: habana-torch-plugin\nVersion: 1.20\n")
    (metadata / "top_level.txt").write_text("habana_frameworks\n")
    return {"PYTHONPATH": f"{package.parent}{os.pathsep}{os.environ['PYTHONPATH']}"}
