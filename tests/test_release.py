"""The wheel, built from the sdist, works outside the checkout and without the extras."""

import shutil
import zipfile

import pytest

from harness.programs import ROOT, python

SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(["deepspeed", "fairscale", "transformers", "peft"]))
import torch, shardwright as sw
assert sys.argv[1] in sw.__file__
model = torch.nn.Linear(2, 1)
model, opt = sw.prepare(model, torch.optim.SGD(model.parameters(), 0.1), engine="fsdp")
before = sw.state_dict(model)
model(torch.ones(2) * sw.world().rank).sum().backward()
opt.step()
sw.save("run", model, opt)
after = sw.state_dict(model)
assert all(torch.allclose(before[key] - after[key], torch.tensor(step)) for key, step in zip(after, (0.05, 0.1)))
"""


@pytest.mark.slow
def test_the_wheel_trains_on_two_ranks(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "src/shardwright", source / "src/shardwright")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    python("-m", "build", "--no-isolation", cwd=source)
    (wheel,) = source.glob("dist/*.whl")
    assert "shardwright/py.typed" in zipfile.ZipFile(wheel).namelist() and list(source.glob("dist/*.tar.gz"))
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    (tmp_path / "train.py").write_text(SCRIPT)
    outside = {"cwd": tmp_path, "env": {"PYTHONPATH": site}}
    python(site / "bin/shardwright", "launch", "--nproc", 2, "train.py", site, **outside)
    python(site / "bin/shardwright", "export", "run", "tuned", **outside)
    assert (tmp_path / "tuned/model.safetensors").exists()
