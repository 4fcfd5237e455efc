"""`sw.unsharded`: inside it a prepared model is an ordinary one, and afterwards it trains on from rank 0's values."""

import copy
import gc
import pickle
import time
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from harness import ALL, SHARDED_WEIGHTS, assert_close, on_ranks, refusal, sgd
from zoo import plain, real
from zoo.plain import Net

MAIN = ("ddp", "fsdp", "zero3")


class Pair:
    """A prepared model and the oracle's, which take the same steps."""

    def __init__(self, job, make, **options):
        self.job, self.steps = job, 0
        self.model, self.opt = job.start(make, **options)
        self.alone = job.build_alone(make)
        self.alone_opt = sgd(self.alone)

    def train(self):
        self.job.run(self.model, self.opt, [self.steps])
        self.job.run_alone(self.alone, self.alone_opt, [self.steps])
        self.steps += 1
        self.job.assert_weights(self.model, self.alone)


def on_host(state):
    return {key: value.cpu() for key, value in state.items()}


def assert_same_loss(model, alone, batch):
    torch.testing.assert_close(model(**batch).cpu(), alone(**batch), atol=1e-5, rtol=0)


@torch.no_grad()
def edit(model, amount=0.1):
    model.stem.weight[2:] += amount
    model.stem.bias.data.mul_(1 + amount)
    model.blocks[0].up.weight.data = model.blocks[0].up.weight.data.clamp(-amount, amount)
    first, second = (block.down.bias for block in model.blocks)
    first.data, second.data = second.data, first.data
    model.load_state_dict({"head.bias": torch.tensor([amount])}, strict=False)


@on_ranks(2, ALL)
def test_one_rank_uses_the_model_alone_and_rank_0s_edits_are_kept(job):
    pair = Pair(job, plain.TiedAcrossBlocks)
    model, alone, batch = pair.model, pair.alone, job.batch(pair.model)
    pair.train()
    listed_before = list(model.parameters())
    with sw.unsharded(model) as given:
        assert given is model and [type(param) for param in model.parameters()] == [nn.Parameter] * len(listed_before)
        assert [type(module) for module in model.modules()] == [type(module) for module in alone.modules()]
        if job.rank == job.size - 1:
            assert_close(model.state_dict(), alone.state_dict())
            twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
            gradients = torch.autograd.grad(model(**batch), listed_before)
            expected = torch.autograd.grad(alone(**batch), list(alone.parameters()))
            assert_close(dict(enumerate(gradients)), dict(enumerate(expected)))
            before = copy.deepcopy(alone)
        edit(model, 0.1 + job.rank)
    edit(alone)
    pair.train()
    if job.rank == job.size - 1:
        for twin in twins:
            assert_same_loss(twin.cpu(), before, batch)
    with torch.inference_mode(), sw.unsharded(model):
        if job.rank == 0:
            model.head.weight.data.mul_(2)
    alone.head.weight.data.mul_(2)
    pair.train()


ODD = [plain.OddShapes, plain.PointsBack, plain.HidesEverywhere, plain.HiddenButTrained, plain.Recurrent]


@on_ranks(2, MAIN)
def test_any_model_runs_on_the_host_and_comes_back(job):
    for make in ODD:
        pair = Pair(job, make)
        model, alone, batch = pair.model, pair.alone, job.batch(pair.model)
        with sw.unsharded(model, device="cpu"):
            assert all(param.is_cpu for param in model.parameters()) and model.device.type == "cpu"
            if job.rank == 0:
                model.stem.weight.data.mul_(0.5)
                alone.stem.weight.data.mul_(0.5)
                assert_same_loss(model, alone, batch)
                assert_same_loss(copy.deepcopy(model), alone, batch)
        if job.rank:
            alone.stem.weight.data.mul_(0.5)
        pair.train()


@on_ranks(2, ["zero2", *MAIN])
def test_rank_0_may_move_the_model_and_load_buffers(job):
    def make():
        model = Net()
        model.register_buffer("count", torch.zeros(2))
        return model

    pair = Pair(job, make)
    state = {key: value + 0.1 for key, value in pair.alone.state_dict().items()}
    with sw.unsharded(pair.model):
        if job.rank == 0:
            pair.model.cpu().load_state_dict(state)
    pair.alone.load_state_dict(state)
    assert pair.model.count.device == job.device and pair.model.count.tolist() == state["count"].tolist()
    pair.train()


@on_ranks(2, MAIN, ["cpu"], who=["rank 0", "all"])
def test_adapters_are_merged_and_saved(job, who):
    pair = Pair(job, real.lora)
    pair.train()
    model, batch = pair.model, job.batch(pair.model)
    expected = pair.alone(**batch).logits
    with sw.unsharded(model):
        if job.rank == 0:
            model.merge_adapter()
    torch.testing.assert_close(model(**batch).logits, expected, atol=1e-5, rtol=0)
    with sw.unsharded(model):
        if job.rank == 0 or who == "all":
            merged = model.merge_and_unload()
        if job.rank == 0:
            merged.save_pretrained(job.folder)
    with torch.no_grad():
        torch.testing.assert_close(model(**batch).logits, expected, atol=1e-5, rtol=0)
    alone = pair.alone.merge_and_unload()
    job.assert_weights(model, pair.alone)
    assert_close(type(alone).from_pretrained(job.folder).state_dict(), alone.state_dict())


@on_ranks(2, MAIN)
def test_parts_nesting_and_exceptions(job):
    pair = Pair(job, Net)
    model, alone, batch = pair.model, pair.alone, job.batch(pair.model)
    with sw.unsharded(model.blocks[1]), torch.no_grad():
        if job.rank == 0:
            model.blocks[1].up.weight[0] = 0.3
            assert_close(copy.deepcopy(model.blocks[1].down).state_dict(), alone.blocks[1].down.state_dict())
        if job.shards_weights:
            with refusal("only a part of the model", "the whole model"):
                model(**batch)
    alone.blocks[1].up.weight.data[0] = 0.3
    pair.train()
    with pytest.raises(KeyError) if job.rank == 0 else torch.no_grad(), sw.unsharded(model.head):
        model.head.weight.data.mul_(2)
        with sw.unsharded(model):
            if job.rank == 0:
                with sw.unsharded(model.stem):
                    model.stem.bias.data.zero_()
                raise KeyError
    alone.head.weight.data.mul_(2)
    alone.stem.bias.data.zero_()
    pair.train()
    for arguments in [(None,), (model, "nowhere"), (model, "meta")]:
        with refusal("unsharded()"):
            sw.unsharded(*arguments)


def resize(model):
    model.head.weight.data = model.head.weight.data.repeat(2, 1)


def tie(model):
    model.head.extra = model.stem.bias


@on_ranks(2, MAIN)
def test_what_cannot_be_followed_is_undone_and_named(job):
    pair = Pair(job, Net)
    changes = {
        "model.head.weight was resized": resize,
        "model.stem.weight was cast": nn.Module.half,
        "model.stem.bias was tied": tie,
        "model.head.bias was removed": lambda model: delattr(model.head, "bias"),
        "model.head: added": lambda model: setattr(model, "head", nn.Linear(6, 1)),
    }
    for phrase, change in changes.items():
        with refusal(phrase, "deepcopy"), sw.unsharded(pair.model):
            if job.rank == 0:
                change(copy.deepcopy(pair.model))
                change(pair.model)
    with sw.unsharded(pair.model):
        if job.rank == 0:
            pair.model.head.bias = nn.Parameter(torch.ones(1, device=job.device))
    pair.alone.head.bias.data.fill_(1)
    pair.train()


@on_ranks(2, SHARDED_WEIGHTS)
def test_training_inside_is_right_or_refused(job):
    pair = Pair(job, Net)
    model, opt, batch = pair.model, pair.opt, job.batch(pair.model, 5)
    with refusal("left gradients in model.stem.weight", "zero_grad"), sw.unsharded(model):
        model(**batch).backward()
        with refusal("a prepared optimizer", "out of the block"):
            opt.step()
    loss = model(**batch)
    with sw.unsharded(model), refusal("from before sw.unsharded()"):
        loss.backward()
    model(**batch).backward()
    with sw.unsharded(model):
        with refusal("`.grad` cannot be used", "sw.clip_grad_norm_"):
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        with refusal("`.grad` cannot be used", "torch.autograd.grad"):
            model(**batch).backward()
        model.zero_grad()
    pair.train()
    with sw.unsharded(model):
        for each in (model, pair.alone):
            own = torch.optim.SGD(each.parameters(), 0.1)
            own.zero_grad()
            each(**each.batch(torch.Generator().manual_seed(0))).backward()
            own.step()
            own.zero_grad()
    pair.train()


OPTIONS = [{}, {"offload": "all", "activation_checkpointing": True}, {"offload": "optimizer"}]


@on_ranks(2, SHARDED_WEIGHTS)
def test_inside_a_window_and_between_a_forward_and_its_backward(job):
    for options in OPTIONS:
        (model, opt), alone = job.start(Net, accumulate=2, **options), job.build_alone(Net)
        alone_opt = sgd(alone)

        def look(then, model=model, alone=alone):
            with sw.unsharded(model):
                if job.rank == 0:
                    assert_same_loss(model, alone, job.batch(model))
            then()

        for step in range(3):
            for index in range(2):
                look(model(**job.batch(model, step, index)).backward)
                look(opt.step)
                opt.zero_grad()
            job.run_alone(alone, alone_opt, [step], accumulate=2)
            with sw.unsharded(model):
                edit(model)
            edit(alone)
        job.assert_weights(model, alone)


@pytest.mark.slow
@on_ranks(4, ["fsdp"], ["cpu"])
def test_shards_in_two_groups(job):
    pair = Pair(job, plain.OddShapes, shard_size=2)
    with sw.unsharded(pair.model):
        assert_close(pair.model.state_dict(), pair.alone.state_dict(), 0)
        edit(pair.model, 0.1 + job.rank)
    edit(pair.alone)
    pair.train()


@on_ranks(2, ["zero2", *MAIN])
def test_what_it_costs(job):
    model, opt = job.start(plain.Wide, precision="bf16")
    job.run(model, opt, [0])
    gc.collect()
    gc.disable()  # the memory must come back without it
    try:
        held = torch.accelerator.memory_allocated()
        with job.counting() as counts, sw.unsharded(model):
            assert {param.dtype for param in model.parameters()} == {torch.float32}
            added = torch.accelerator.memory_allocated() - held
        assert torch.accelerator.memory_allocated() == held
    finally:
        gc.enable()
    whole = sum(param.nbytes for param in plain.Wide().parameters())
    assert (added, counts["collectives"]) == ((whole, 1) if job.shards_weights else (0, 0))
    assert counts["bytes_in"] == counts["bytes_out"] == 0


@pytest.mark.slow
@on_ranks(2, ["fsdp"], ["cpu"], fresh=True)
def test_a_slow_rank_0_is_no_stall(job):
    model, _ = job.start(Net)
    sw.world(timeout=1)
    with sw.unsharded(model):
        if job.rank == 0:
            time.sleep(3)
            model.head.bias.data.fill_(3)
    assert job.weights(model)["head.bias"] == 3


@pytest.mark.slow
@on_ranks(2, ["fsdp"], ["cpu"], fresh=True)
def test_entering_alone_is_refused_long_before_the_timeout(job):
    model, _ = job.start(Net, timeout=600)
    if job.rank == 0:
        with refusal("rank 1 did not arrive at sw.unsharded()", "Put the `if` on the rank inside it"):
            sw.unsharded(model).__enter__()
    dist.barrier()


@on_ranks(2, ["fsdp"], ["cpu"])
def test_a_call_for_all_ranks_on_one_is_refused(job):
    pair = Pair(job, Net)
    with refusal("the end of sw.unsharded()"), sw.unsharded(pair.model):
        if job.rank == 0:
            sw.world().barrier()
    pair.train()


@pytest.mark.slow
@on_ranks(2, SHARDED_WEIGHTS, ["cpu"], fresh=True, timeout=300)
def test_a_compiled_model(job):
    torch.compile = partial(torch.compile, backend="eager")
    pair = Pair(job, Net, compile=True)
    pair.train()
    with sw.unsharded(pair.model):
        if job.rank == 0:
            assert_same_loss(pair.model, pair.alone, job.batch(pair.model))
            edit(pair.model)
    edit(pair.alone)
    pair.train()


@on_ranks(2, MAIN)
def test_all_ranks_add_a_module(job):
    pair = Pair(job, Net)
    for _ in range(2):
        with sw.unsharded(pair.model):
            for model in (pair.model, pair.alone):
                torch.manual_seed(3)
                model.head = nn.Linear(6, 1).to(model.stem.weight.device)
                model.stem.weight.data.mul_(2)
    job.assert_weights(pair.model, pair.alone)
    pair.alone_opt = sgd(pair.alone)
    with refusal("added or removed after prepare()") if job.engine == "zero3" else nullcontext():
        pair.model(**job.batch(pair.model))
        pair.opt = job.prepare(sgd(pair.model))
        pair.train()
