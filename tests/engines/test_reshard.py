"""`reshard`: what FSDP keeps between passes, what that saves, and that the numbers stay those of one process."""

import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import shardwright as sw
from harness import on_ranks, sgd
from harness.job import refusal
from harness.mixes import resharding
from harness.oracle import batches_for, loss_of, train_alone
from zoo import plain, real
from zoo.plain import Net, Wide

MIX = ("step", "backward", "step", "forward")  # the root's first


class Even(Wide):
    """Two ranks split each of its weights without padding."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(self.width, 2)

    def forward(self, x, y):
        return (self.head(self.features(x)).float() - y).square().mean()


class FrozenBase(Even):
    """As with adapters, each block has frozen and trained weights. The root has frozen ones alone."""

    def __init__(self):
        super().__init__()
        self.requires_grad_(False)
        for block in self.blocks:
            block.norm.requires_grad_(True)


def bytes_of(module, trained=False):
    return sum(param.nbytes for param in module.parameters() if param.requires_grad or not trained)


def traffic(job, model, opt, accumulate=1, warm_up=4):
    """The collectives of a step that is not audited, and the bytes they deliver: of a reduction, this rank's half."""
    job.run(model, opt, range(warm_up), accumulate)
    with job.counting() as counts:
        job.run(model, opt, [warm_up], accumulate)
    return counts["collectives"], counts["collective_bytes"]


# What it saves


@on_ranks(2, ["fsdp"])
def test_each_value_gathers_and_reduces_exactly_as_often_as_it_says(job):
    whole, blocks = bytes_of(Even()), bytes_of(Even().blocks)
    found = {
        value: traffic(job, *job.start(Even, reshard=value, accumulate=4), 4)
        for value in ("auto", "forward", "backward", "step")
    }
    assert found["auto"] == found["forward"] == (4 * 8, 4 * (1.5 * whole + blocks))
    assert found["backward"] == (4 * 6, 4 * 1.5 * whole)
    assert found["step"] == (6, 1.5 * whole)


@on_ranks(2, ["fsdp"])
def test_each_group_follows_its_own_value(job):
    block = bytes_of(Even().blocks[0])
    root = bytes_of(Even()) - 2 * block
    with resharding(("forward", "step", "backward")):
        model, opt = job.start(Even, accumulate=3)
    assert traffic(job, model, opt, 3) == (3 * 2 + 2 + 3 * 2, 1.5 * (3 * root + block + 3 * block))


@on_ranks(2, ["fsdp"])
def test_a_step_costs_what_hand_tuned_code_does(job):
    model, opt = job.start(Even, reshard="step", accumulate=2)
    job.run(model, opt, range(4), 2)
    batch = {name: value.to(job.device) for name, value in job.batch(Even()).items()}
    with job.counting() as ours:
        for _ in range(2):
            model(**batch).backward()
            opt.step()
            opt.zero_grad()
    model = job.build(Even).to(job.device)
    for module in (*model.blocks, model):
        fully_shard(module, reshard_after_forward=False)
    with job.counting() as theirs:
        for last in (False, True):
            model.set_requires_gradient_sync(last)
            model.set_reshard_after_backward(last)
            model(**batch).backward()
    assert ours == theirs


@on_ranks(2, ["fsdp"])
def test_a_frozen_base_is_gathered_once_also_for_evaluation(job):
    model, opt = job.start(FrozenBase, reshard="step", accumulate=2)
    assert traffic(job, model, opt, 2) == (4, 1.5 * bytes_of(FrozenBase(), trained=True))
    with job.counting() as counts, torch.no_grad():
        for _ in range(3):
            model(**job.batch(model))
    assert (counts["collectives"], counts["collective_bytes"]) == (2, bytes_of(FrozenBase(), trained=True))
    job.assert_weights(model, train_alone(FrozenBase, job.size, steps=5, accumulate=2))


@on_ranks(2, ["fsdp"])
def test_memory_is_held_for_as_long_as_the_value_says(job):
    def held(value, make):
        """Beyond the shards: without a backward pass to come, with one, after it, and in the optimizer's step."""
        model, opt = job.start(make, lambda model: torch.optim.SGD(model.parameters(), lr=0.1), reshard=value)
        batch = {name: tensor[:0].to(job.device) for name, tensor in job.batch(model).items()}  # no activations
        start, seen = torch.accelerator.memory_allocated(), []

        def look(*_):
            seen.append(round((torch.accelerator.memory_allocated() - start) / bytes_of(make()), 1))

        opt.register_step_post_hook(look)
        with torch.no_grad():
            model(**batch)
        look()
        loss = model(**batch)
        look()
        loss.backward()
        look()
        opt.step()
        return seen, (model, opt)  # kept, so that no collection frees it while the next is measured

    cases = [("backward", Even), ("step", Even), ("step", FrozenBase)]
    found = [held(*case) for case in cases]
    assert [seen for seen, _ in found] == [[0, 1, 0.5, 0.5], [1, 1, 1.5, 0.5], [1, 1, 1, 1]]


class RoutesInFp32(Even):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Fp32Block(self.width) for _ in range(3))


class Fp32Block(plain.Block):
    def forward(self, x):
        hidden = self.up(self.norm(x)).tanh()
        with torch.autocast(x.device.type, enabled=False):
            return x + self.down(hidden.float()) + hidden.float() @ self.up.weight


@on_ranks(2, ["fsdp"], timeout=120)
def test_compiled_blocks_are_gathered_in_16_bits_too(job):
    def run(compile):
        model, opt = job.start(RoutesInFp32, precision="bf16", compile=compile)
        return traffic(job, model, opt), job.weights(model), model

    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True))
        counts, weights, model = run(compile=True)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2  # only the first block is given 16 bits
    eager_counts, eager_weights, _ = run(compile=False)
    assert counts == eager_counts
    torch.testing.assert_close(weights, eager_weights, atol=1e-6, rtol=0)
    with sw.unsharded(model):
        assert type(model.blocks[0].up) is nn.Linear


# The numbers

MODELS = [
    plain.TiedAcrossBlocks,
    plain.RepeatsABlock,
    plain.NeverUsed,
    plain.OddShapes,
    plain.ReadsAChildsWeight,
    plain.CheckpointsItself,
    plain.Recurrent,
    plain.PartlyFrozen,
]


@pytest.mark.sampled(1)
@on_ranks(2, ["fsdp"], ["sim"], values=[MIX, ("backward",), ("step",)])
def test_awkward_models_train_as_in_one_process(job, values):
    for make in MODELS:
        with resharding(values):
            job.assert_trains_as_alone(make, accumulate=2, max_grad_norm=0.1)


@pytest.mark.sampled(1)
@on_ranks(2, ["fsdp"], ["sim"], values=[MIX, ("backward",), ("step",)])
def test_ranks_may_skip_blocks(job, values):
    with resharding(values):
        job.assert_trains_as_alone(plain.Routed, accumulate=2, find_unused=True, blocks=["experts.*", "Block"])


@pytest.mark.slow
@on_ranks(4, ["fsdp"], ["sim"], offload=[None, "all"])
def test_hybrid_sharding_and_offload(job, offload):
    model, opt = job.start(Net, reshard="step", accumulate=3, shard_size=2, offload=offload)

    def backward(loss):
        loss.backward()
        if opt.steps == 1:
            model.stem.weight.grad.norm()

    job.run(model, opt, accumulate=3, backward=backward)
    job.assert_weights(model, train_alone(Net, job.size, accumulate=3))


@on_ranks(2, ["fsdp"], ["cpu"])
def test_16_bit_gradients_are_summed_in_the_masters_dtype(job):
    def gradient(reshard):
        model, opt = job.start(Net, precision="bf16", accumulate=8, reshard=reshard)
        for index in range(8):
            model(**job.batch(model, 0, index)).backward()
            if not opt.will_step:
                opt.step()
        return model.blocks[0].up.weight.grad.full_tensor()

    torch.testing.assert_close(gradient("step"), gradient("forward"), atol=1e-8, rtol=1e-5)


def both_ways(job, between, make=Net, **options):
    """Trains with `between(model, step, index)` after each backward pass, beside plain PyTorch. Returns its results.

    The loop divides the loss and leaves the reduction out by `no_sync`, so that `.grad` means the same on both sides.
    """
    (model, opt), alone = job.start(make, reshard="step", **options), job.build_alone(make)
    alone_opt, results = sgd(alone), []
    for step in range(3):
        for index, row in enumerate(batches_for(alone, step, job.size, 3)):
            with model.no_sync():
                (loss_of(model(**row[job.rank])) / 3).backward()
            (sum(loss_of(alone(**batch)) for batch in row) / 3 / job.size).backward()
            results.append((between(model, step, index), between(alone, step, index)))
        for each in (opt, alone_opt):
            each.step()
            each.zero_grad(set_to_none=step == 0)
    job.assert_weights(model, alone)
    return results


def set_to_none(weight):
    weight.grad = None


def assign(weight):
    weight.grad = torch.ones_like(weight)


def assign_alias(weight):
    weight.grad = weight.grad.detach()


USES = {
    "norm": lambda weight: float(weight.grad.norm()),
    "a row": lambda weight: float(weight.grad.data[1].sum()),
    "full_tensor": lambda weight: float(getattr(weight.grad, "full_tensor", weight.grad.clone)().sum()),
    "clip": lambda weight: float(nn.utils.clip_grad_norm_([weight], 0.01)),
    "foreach": lambda weight: float(nn.utils.clip_grad_norm_([weight], 0.01, foreach=True)),
    "zero_": lambda weight: weight.grad.zero_() is None,
    "None": set_to_none,
    "assigned": assign,
    "alias": assign_alias,
}


@pytest.mark.sampled(1)
@on_ranks(2, ["fsdp"], ["cpu", "sim"])
def test_a_gradient_that_the_loop_uses_between_passes_is_that_of_one_process(job):
    for name, use in USES.items():
        if name == "foreach" and job.device_type == "sim":
            continue

        def between(model, step, index, use=use):
            return use(model.blocks[0].up.weight) if index == step % 2 else None

        for ours, expected in both_ways(job, between):
            assert ours == pytest.approx(expected, abs=1e-6), name


@on_ranks(2, ["fsdp"])
def test_only_a_use_of_its_values_reduces_a_gradient_early(job):
    model, opt = job.start(Even, reshard="step", accumulate=3)
    weight = model.stem.weight
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model(**job.batch(model)).backward()
        with job.counting() as counts:
            if job.rank == 0:
                assert weight.grad is not None and weight.grad.shape == weight.shape
            weight.detach().abs()
        assert counts["collectives"] == 0
        with job.counting() as counts:
            assert weight.grad.to_local().any() and model.head.weight.grad.to_local().any()
        assert (counts["collectives"], counts["collective_bytes"]) == (3, bytes_of(Even()) / 2)
        opt.step()
        model(**job.batch(model)).backward()  # which would warn, had the reduction been taken for an edit
    weight.grad.mul_(0.5)
    opt.step()
    with (
        pytest.warns(UserWarning, match="inside an accumulation window") if job.rank == 0 else warnings.catch_warnings()
    ):
        model(**job.batch(model)).backward()


@pytest.mark.slow
@on_ranks(2, ["fsdp"], ["cpu"], fresh=True)
def test_a_rank_that_alone_uses_a_gradient_inside_a_window_is_told_why_it_cannot(job):
    def train(reshard, when):
        model, opt = job.start(Net, reshard=reshard, accumulate=2)
        for _ in range(2):
            model(**job.batch(model)).backward()
            if job.rank == 0 and when(opt):
                model.stem.weight.grad.to_local()
            sw.world().barrier()
            opt.step()

    train("backward", lambda opt: True)
    train("step", lambda opt: opt.will_step)
    with refusal("a use of the gradient of model.stem.weight"):
        train("step", lambda opt: True)


def through_the_loop(model):
    with torch.no_grad():
        model.blocks[0].up.weight.mul_(0.5)


def through_the_shard(model):
    weight = model.blocks[0].up.weight.detach()
    getattr(weight, "to_local", weight.detach)().mul_(0.5)


def through_a_state_dict(model):
    model.load_state_dict({"stem.weight": torch.eye(model.width)}, strict=False)


def while_unsharded(model):
    with sw.unsharded(model) if hasattr(model, "no_sync") else torch.no_grad(), torch.no_grad():
        model.head.weight[0] *= 2


@on_ranks(2, ["fsdp"], edit=[through_the_loop, through_the_shard, through_a_state_dict, while_unsharded])
def test_a_write_to_a_frozen_weight_reaches_the_next_pass(job, edit):
    both_ways(job, lambda model, step, index: edit(model) if index == step else None, FrozenBase)


@on_ranks(2, ["fsdp"], ["cpu"])
def test_so_does_one_that_a_step_hook_makes(job):
    def with_hook(model):
        opt = sgd(model)
        opt.register_step_post_hook(lambda *_: model.blocks[0].up.weight.data.mul_(0.5))
        return opt

    job.assert_trains_as_alone(FrozenBase, with_hook, reshard="step")


@on_ranks(2, ["fsdp"], ["cpu"], reshard=["backward", "step"])
def test_weights_may_be_frozen_and_unfrozen_inside_a_window(job, reshard):
    def between(model, step, index):
        model.blocks[1].requires_grad_((step + index) % 3 == 2)

    with resharding((reshard,)):
        both_ways(job, between, find_unused=True)


@pytest.mark.slow
@on_ranks(2, ["fsdp"], ["cpu"])
def test_generating_inside_a_window_leaves_it_as_it_was(job):
    def between(model, step, index):
        if step == index == 1:
            return model.generate(input_ids=torch.ones(1, 2, dtype=torch.long), max_new_tokens=2).tolist()
        return None

    assert all(ours == expected for ours, expected in both_ways(job, between, real.lora))


@on_ranks(2, ["fsdp"], ["cpu"])
def test_a_load_inside_a_window_drops_its_gradients_and_the_gathered_weights(job):
    model, opt = job.start(FrozenBase, reshard="step", accumulate=2)
    job.run(model, opt, [0], 2)
    sw.save(job.folder, model, opt)
    through_the_loop(model)
    job.run(model, opt, [7], 1)
    sw.load(job.folder, model, opt)
    job.run(model, opt, [1, 2], 2)
    job.assert_weights(model, train_alone(FrozenBase, job.size, accumulate=2))


@on_ranks(2, ["ddp", "zero3"], ["cpu"])
def test_other_engines_refuse_it_and_name_the_one_that_can(job):
    with refusal("does not support reshard", "These can: engine='fsdp'"):
        job.start(Net, reshard="step")
