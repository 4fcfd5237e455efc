"""`shardwright launch --drop-in` runs scripts for stock accelerate and transformers on our engines."""

import pytest

from harness.launched import assert_trained
from harness.programs import ROOT, shardwright

pytest.importorskip("accelerate")
ACCELERATE = ROOT / "tests/scripts/stock_accelerate.py"


def test_an_accelerate_script_is_sharded_and_is_the_first_to_import_torch(tmp_path):
    shardwright("launch", "--drop-in", "--nproc", 2, "--engine", "fsdp", ACCELERATE, tmp_path)
    for report in assert_trained(tmp_path):
        assert (report["class"], report["one class"], report["imported for us"]) == ("FSDPNet", True, [])
