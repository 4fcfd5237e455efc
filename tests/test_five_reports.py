"""The five bug reports that this project began with: the user's error without us, and the right weights with us."""

import copy

import pytest
import torch
from torch import nn

import shardwright as sw
from harness import ALL, on_ranks, sgd, train_alone
from harness.programs import python
from zoo import real
from zoo.plain import WIDTH, Captioner, Net, Wide

MIXED_DEVICES = "same device|two devices"


def on(device, batch):
    return {name: value.to(device) for name, value in batch.items()}


class Llava(Net):
    def __init__(self):
        super().__init__()
        self.tower, self.projector = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def features(self, x):
        return self.encode(self.projector(self.tower(x)))


@on_ranks(2, ALL)
def test_a_model_split_between_the_cpu_and_a_device(job):
    model = job.build(Llava)
    model.tower.to(job.device)
    with pytest.raises(RuntimeError, match=MIXED_DEVICES):
        model(**on(job.device, job.batch(model)))
    model, opt = job.prepare(
        nn.DataParallel(model) if job.device_type == "cuda" else in_data_parallel(model), sgd(model)
    )
    job.run(model, opt)
    job.assert_weights(model, train_alone(Llava, job.size))


def in_data_parallel(model):
    wrapper = nn.DataParallel(nn.Identity(), device_ids=[0, 1])
    wrapper.module = model
    return wrapper


@on_ranks(1, ["single"])
def test_a_projector_added_after_a_device_map(job):
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    if torch.accelerator.device_count() < 2:
        pytest.skip("needs two devices")
    model, devices = job.build(Llava), [torch.device(job.device_type, index) for index in (0, 1)]
    model.hf_device_map = {"tower": 0, "stem": 0, "blocks.0": 0, "blocks.1": 1, "head": 1}
    for path, index in model.hf_device_map.items():
        add_hook_to_module(model.get_submodule(path), AlignDevicesHook(devices[index], place_submodules=True))

    def loss(model, batch):
        return model(batch["x"], batch["y"].to(model.head.weight.device))

    with pytest.raises(RuntimeError, match=MIXED_DEVICES):
        loss(model, job.batch(model))
    model, opt = job.prepare(model, sgd(model))
    assert [model.projector.weight.device, model.head.weight.device] == devices
    job.run(model, opt, loss=loss)
    job.assert_weights(model, train_alone(Llava, 1))


def half_tower():
    model = Captioner()
    model.vision_tower[0].half()
    return model


def widened():
    model = half_tower()
    model.vision_tower[0].float()
    return model


@on_ranks(2, ALL)
def test_an_fp16_tower_hidden_in_a_list(job):
    model = job.build(half_tower).to(job.device)
    with pytest.raises(RuntimeError, match=f"{MIXED_DEVICES}|dtype"):
        model(**on(job.device, job.batch(model)))
    model, opt = job.start(half_tower)
    job.run(model, opt)
    weight = next(model.vision_tower[0].parameters())
    assert (weight.device, weight.dtype, weight.requires_grad) == (job.device, torch.float32, False)
    if job.shards_weights and job.size > 1:
        shard = weight.ds_tensor if job.engine == "zero3" else weight.to_local()
        assert shard.numel() < weight.numel()
    elif not job.shards_weights:
        assert weight.numel()
    job.assert_weights(model, train_alone(widened, job.size))


@on_ranks(2, ["single", "ddp", "fsdp", "fairscale1", "fairscale2"], through=["prepare", "load_state_dict", "load"])
def test_resuming_galore(job, through):
    pytest.importorskip("galore_torch")
    earlier = job.build_alone(Wide)
    earlier_opt = real.galore(earlier)
    job.run_alone(earlier, earlier_opt, [0])
    earlier_opt.zero_grad()

    def resumed(device):
        model = job.build(Wide).to(device)
        model.load_state_dict(earlier.state_dict())
        opt = real.galore(model)
        opt.load_state_dict(copy.deepcopy(earlier_opt.state_dict()))
        return model, opt

    model, opt = resumed(job.device)
    with pytest.raises(RuntimeError, match=MIXED_DEVICES):
        job.run(model, opt, [1], loss=lambda model, batch: model(**on(job.device, batch)))
    model, opt = job.prepare(*resumed("cpu")) if through == "prepare" else job.start(Wide, real.galore)
    if through == "load_state_dict":
        model.load_state_dict(earlier.state_dict())
        opt.load_state_dict(earlier_opt.state_dict())
    elif through == "load":
        sw.save(job.folder, earlier, earlier_opt)
        sw.load(job.folder, model, opt)
    job.run(model, opt, [1, 2])
    job.assert_weights(model, train_alone(Wide, job.size, real.galore), 1e-4)


@on_ranks(2, ["ddp"])
def test_a_plain_module_has_no_device_for_the_comm_hook_example(job):
    with pytest.raises(AttributeError, match="device"):
        job.build(Net).device  # noqa: B018
    model, _ = job.assert_trains_as_alone(Net, tolerance=1e-3, comm_hook="fp16")
    assert isinstance(model, nn.parallel.DistributedDataParallel)
    assert (model.device, model.device_ids) == (job.device, [job.device.index])
    assert sw.device_of(nn.ReLU()) == job.device


PLUGIN_USER = """
import sys, torch
if sys.argv[1] == "without":
    from accelerate import Accelerator
    Accelerator().prepare(torch.nn.Linear(2, 2))
import shardwright as sw
from harness import Job, train_alone
from zoo.plain import Net
job = Job("ddp", "cpu", None)
model = job.build(Net)
opt = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
prepare = sw.prepare if sys.argv[1] == "prepare" else lambda *a, **k: sw.Accelerator(**k).prepare(*a)
model, opt = prepare(model, opt, engine="deepspeed")
job.run(model, opt)
job.assert_weights(model, train_alone(Net, 1))
print(model.device.type == sys.modules["deepspeed"].get_accelerator().device_name() != "hpu")
"""


@pytest.mark.sampled(1)
@pytest.mark.parametrize("how", ["without", "prepare", "Accelerator"])
def test_a_vendor_plugin_without_its_hardware(how, broken_habana):
    done = python("-c", PLUGIN_USER, how, env=broken_habana, check=False)
    if how == "without":
        assert "libhl_logger.so" in done.stderr
    else:
        assert done.stdout == "True\n", done.stderr


@on_ranks(2, ["zero2"], fresh=True)
def test_deepspeed_is_held_to_our_device_after_it_chose_the_cpu(job):
    from deepspeed.accelerator import get_accelerator

    sw.world()
    job.assert_trains_as_alone(Net, device="cpu")
    assert get_accelerator().device_name() == "cpu"
    model, _ = job.assert_trains_as_alone(Net)
    assert get_accelerator().device_name() == model.device.type == job.device_type
