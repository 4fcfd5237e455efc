"""What `scripts/train.py` must have left behind."""

import json

import torch
from torch.utils.data import DataLoader

from harness.oracle import assert_close, build, sgd
from harness.programs import ROOT
from zoo.plain import Net, samples

TRAIN = ROOT / "tests/scripts/train.py"


def reports(folder):
    return [json.loads(file.read_text()) for file in sorted(folder.glob("rank-*.json"))]


def assert_trained(folder, ranks=2):
    found, model = reports(folder), build(Net)
    assert [report["size"] for report in found] == [ranks] * ranks
    opt = sgd(model)
    for batch in DataLoader(samples(24), 4):
        opt.zero_grad()
        model(**batch).backward()
        opt.step()
    assert_close({key: torch.tensor(value) for key, value in found[0]["weights"].items()}, model.state_dict())
    return found
