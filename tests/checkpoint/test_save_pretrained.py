"""`save_pretrained` of a prepared model writes what it writes in one process."""

import time

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import shardwright as sw
from harness import SHARDED_WEIGHTS, assert_close, on_ranks, refusal, train_alone
from harness.folders import assert_same_files, files_in
from zoo import real


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = real.llama(vocab_size=6301)  # too large a table for ZeRO-3 to keep gathered
        self.batch = real.tokens

    def forward(self, **batch):
        return self.body(**batch)

    def save_pretrained(self, folder):
        self.body.save_pretrained(folder, max_shard_size="100KB")
        torch.save(self.body.model.norm.state_dict(), folder / "norm.bin")


def saved_alone(job, model, **settings):
    with sw.world().main_first():
        if job.rank == 0:
            model.save_pretrained(job.folder / "alone", **settings)
    return job.folder / "alone"


@on_ranks(2, ["ddp", "zero2", *SHARDED_WEIGHTS])
def test_every_rank_may_call_it_on_a_part_and_finds_the_files_complete(job):
    model, opt = job.start(Wrapper)
    job.run(model, opt, [0])
    alone = saved_alone(job, train_alone(Wrapper, job.size, steps=1).body)
    whole = sw.state_dict(model.body)
    calls = {
        "plain": {},
        "flag": {"is_main_process": job.rank == 0},
        "whole": {"state_dict": dict(whole)},
        "none elsewhere": {"state_dict": dict(whole) or None},
    }
    if job.engine != "zero3":
        calls["own"] = {"state_dict": model.body.state_dict()}
    for name, settings in calls.items():
        if job.rank == 0 and name == "flag":
            time.sleep(0.2)
        if job.rank == 1 and name == "none elsewhere":  # so that rank 0 is in its next call by then
            time.sleep(0.3)
        model.body.save_pretrained(job.folder / name, **settings)
        assert_same_files(job.folder / name, alone)
    (job.folder / "file").touch()
    with pytest.raises(Exception, match="Not a directory"):
        model.body.save_pretrained(job.folder / "file/below")


@pytest.mark.sampled(1)
@on_ranks(2, ["ddp", "fsdp"], ["cpu"])
def test_one_rank_alone_saves_whole_weights_and_is_refused_sharded_ones(job):
    model, opt = job.start(real.llama)
    alone, whole = saved_alone(job, job.build_alone(real.llama)), sw.state_dict(model)
    if job.rank == 0:
        if job.shards_weights:
            with refusal("needs every rank", "Call it on every rank"):
                model.save_pretrained(job.folder / "out")
            assert not (job.folder / "out").exists()
        model.save_pretrained(job.folder / "out", state_dict=whole if job.shards_weights else None)
        assert_same_files(job.folder / "out", alone)
    dist.barrier()
    job.run(model, opt, [0])
    model.save_pretrained(job.folder / "out")
    assert_close(type(job.build_alone(real.llama)).from_pretrained(job.folder / "out").state_dict(), job.weights(model))


@pytest.mark.slow
@on_ranks(2, ["ddp", "fsdp"], ["cpu"])
def test_ranks_that_name_other_folders_or_call_without_the_main_one(job):
    model, _ = job.start(real.lora)
    alone, own = saved_alone(job, job.build_alone(real.lora)), job.folder / str(job.rank)
    if job.shards_weights:
        with refusal("only rank 0 writes"):
            model.save_pretrained(own)
        if job.rank == 1:
            with refusal("needs every rank"):
                model.save_pretrained(own)
    else:
        model.save_pretrained(own)
        assert_same_files(own, alone)
        if job.rank == 1:
            model.save_pretrained(job.folder / "by one")
            assert_same_files(job.folder / "by one", alone)
    sw.world().barrier()


def with_hub_mixin():
    class Net(nn.Sequential, pytest.importorskip("huggingface_hub").PyTorchModelHubMixin):
        def __init__(self, width: int = 3):
            super().__init__(nn.Linear(width, 5), nn.BatchNorm1d(5), nn.Linear(5, 1))

    return Net(width=4)


@pytest.mark.sampled(1)
@on_ranks(2, [*SHARDED_WEIGHTS, "zero2"], ["cpu"], make=[with_hub_mixin, real.unet, Wrapper])
def test_other_libraries_and_a_method_of_the_script(job, make):
    model, _ = job.start(make)
    model.save_pretrained(job.folder / "out")
    assert_same_files(job.folder / "out", saved_alone(job, job.build_alone(make)), 0)


@on_ranks(2, ["ddp", *SHARDED_WEIGHTS])
def test_parts_and_containers_are_exported_and_loaded(job):
    model, _ = job.start(Wrapper)
    alone, other = job.build_alone(Wrapper), torch.manual_seed(7) and Wrapper()
    for each in (model, alone):
        each.body.model.load_state_dict(other.body.model.state_dict())
        each.body.lm_head.load_state_dict({"weight": other.body.lm_head.weight * 2})
    with pytest.raises(RuntimeError, match=r"size mismatch(?s:.*)6301"):
        model.body.lm_head.load_state_dict({"weight": torch.ones(3, 3)})
    parts, expected = (nn.ModuleDict({"all": each, "norm": each.body.model.norm}) for each in (model, alone))
    sw.export(parts, job.folder)
    assert_close(load_file(job.folder / "model.safetensors"), expected.state_dict(), 0)
    assert_close(sw.world().control.broadcast(sw.state_dict(parts)), expected.state_dict(), 0)


@on_ranks(2, ["fsdp"])
def test_saving_between_a_forward_and_its_backward_leaves_the_ranks_in_step(job):
    def saving(model, batch):
        loss = model(**batch).loss
        sw.save(job.folder / "run", model)
        model.save_pretrained(job.folder / "out")
        return loss

    model, opt = job.start(real.lora)
    job.run(model, opt, range(2), loss=saving)
    job.assert_weights(model, train_alone(real.lora, job.size, steps=2))


@pytest.mark.slow
@on_ranks(2, ["fsdp"], ["cpu"], fresh=True)
def test_the_accelerator_saves_a_part_in_shards(job):
    accelerator = sw.Accelerator(**job.options)
    model = accelerator.prepare(job.build(Wrapper))
    accelerator.save_model(model.body.model, job.folder, max_shard_size="100KB")
    files = [name for name in files_in(job.folder) if name.endswith(".safetensors")]
    found = {key: value for name in files for key, value in load_file(job.folder / name).items()}
    assert len(files) > 1
    assert_close(found, job.build_alone(Wrapper).body.model.state_dict(), 0)
