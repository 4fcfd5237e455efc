"""`check`, `launch` and `explain` with ranks that share a batch."""

import json

import pytest

from harness.programs import shardwright
from shardwright import cli

SCRIPT = """
import torch, shardwright as sw
from torch import nn
from torch.utils.data import DataLoader

def build():
    blocks = (nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)) for _ in range(2))
    return nn.Sequential(nn.Embedding(16, 8), *blocks, nn.Linear(8, 16))

if __name__ == "__main__":
    assert sw.world().data_size == 1
    data = torch.randint(16, (12, 6), generator=torch.Generator().manual_seed(0))
    model = build()
    opt = torch.optim.SGD(model.parameters(), 0.1)
    model, opt, loader = sw.prepare(model, opt, DataLoader(data, 2, shuffle=True))
    for ids in loader:
        nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()
        opt.step()
        opt.zero_grad()
"""
ON_CPU = {"SHARDWRIGHT_DEVICE": "cpu"}


@pytest.mark.slow
def test_check_compares_a_mesh_with_one_process_on_the_same_batches(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    oracle, *rows = shardwright("check", "--tensor-parallel", 2, tmp_path / "train.py", env=ON_CPU).stdout.splitlines()
    assert "2 ranks with tensor_parallel=2" in oracle
    assert [row.split() for row in rows] == [["fsdp", "equal"]]


@pytest.mark.slow
def test_check_says_how_many_ranks_a_scripts_own_options_need(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT.replace("shuffle=True))", "shuffle=True), context_parallel=4)"))
    done = shardwright("check", tmp_path / "train.py", env=ON_CPU, check=False)
    assert done.returncode == 2 and "--nproc 4" in done.stdout


def test_explain_plans_for_the_fewest_ranks_that_the_mesh_needs(tmp_path, capsys):
    (tmp_path / "train.py").write_text(SCRIPT)
    words = ["explain", f"{tmp_path / 'train.py'}:build", "--tensor-parallel", "2", "--json"]
    assert cli.main(words) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["engine"], plan["world_size"]) == ("fsdp", 2)
    assert cli.main([*words, "--world-size", "3"]) != 0
    assert "--world-size 3" in capsys.readouterr().err
