"""Hooks on weights see what they would in one process: the global batch's gradient, whole, once in a backward pass."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import shardwright as sw
from harness import ALL, DISTRIBUTED, batches_for, on_ranks, refusal, sgd, train_alone
from zoo import plain


class Odd(plain.HiddenButTrained):
    """Has a scalar, a tied weight and hidden ones."""

    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(0.5))
        self.blocks[1].up.weight = self.blocks[0].up.weight

    def features(self, x):
        return super().features(x) * self.temperature


def clamp(gradient):
    return gradient.clamp(-0.002, 0.002)


def normalize(gradient):
    return gradient / gradient.norm() / 10


def clamp_sum(param):
    param.grad.clamp_(-0.003, 0.003)


def on_global_batch(model, opt, ranks, steps, accumulate=1):
    """The oracle, with one backward pass for all ranks' micro-batches."""
    for step in steps:
        for batches in batches_for(model, step, ranks, accumulate):
            (sum(model(**batch) for batch in batches) / ranks / accumulate).backward()
        opt.step()
        opt.zero_grad()


def with_hooks(model, prepare, run):
    """Sets hooks before `prepare`, after it and between steps, and removes some. Returns what one of them saw."""
    seen = []
    early = model.stem.weight.register_hook(clamp)
    model.temperature.register_hook(clamp)
    model.blocks[0].down.weight.register_post_accumulate_grad_hook(clamp_sum)
    prepared, opt = prepare(model, sgd(model))
    model.stem.weight.register_hook(normalize)
    model.blocks[1].up.weight.register_hook(lambda gradient: seen.append((type(gradient), gradient.cpu().clone())))
    model.layers[0].weight.register_hook(normalize)
    late = model.head.weight.register_hook(normalize)
    run(prepared, opt, [0])
    early.remove()
    late.remove()
    model.gains["last"].register_hook(clamp)
    run(prepared, opt, [1, 2])
    return prepared, seen


def assert_hooks_as_alone(job, tolerance=1e-5, accumulate=1, **options):
    model, seen = with_hooks(
        job.build(Odd),
        lambda *objects: job.prepare(*objects, accumulate=accumulate, **options),
        lambda *given: job.run(*given, accumulate=accumulate, backward=sw.backward),
    )
    alone, expected = with_hooks(
        job.build_alone(Odd),
        lambda *objects: objects,
        lambda model, opt, steps: on_global_batch(model, opt, job.size, steps, accumulate),
    )
    job.assert_weights(model, alone, tolerance)
    assert [kind for kind, _ in seen] == [torch.Tensor] * 3 * accumulate
    torch.testing.assert_close([each for _, each in seen], [each for _, each in expected], atol=tolerance, rtol=0)


@on_ranks(2, ALL, accumulate=[1, 2])
def test_hooks_that_are_not_linear_give_one_processes_result(job, accumulate):
    assert_hooks_as_alone(job, accumulate=accumulate)


@pytest.mark.slow
@on_ranks(2, ["fsdp", "zero3"], offload=["optimizer", "all"])
def test_so_they_do_with_offload(job, offload):
    assert_hooks_as_alone(job, accumulate=2, offload=offload)


@pytest.mark.slow
@on_ranks(4, ["fsdp"], ["cpu"])
def test_so_they_do_with_two_copies_of_the_shards(job):
    assert_hooks_as_alone(job, shard_size=2)


@on_ranks(2, ["single", "ddp", "fsdp", "zero2"], ["cpu"])
def test_under_fp16_a_hook_sees_no_scale_and_hides_no_overflow(job):
    assert_hooks_as_alone(job, 2e-3, accumulate=2, precision="fp16")
    for register, hook in [("register_hook", torch.zeros_like), ("register_post_accumulate_grad_hook", zero)]:
        model, opt = job.start(plain.Net, precision="fp16", accumulate=2)
        for param in model.parameters():
            getattr(param, register)(hook)
        for factor in (1e9, 1):
            sw.backward(model(**job.batch(model)) * factor)
            opt.step()
        assert opt.steps == 0


@on_ranks(2, ["single", "ddp", "fsdp", "zero3"])
def test_a_hook_outlives_loading_and_casting(job):
    alone, path = job.build_alone(plain.Net), job.folder / "model.safetensors"
    if job.rank == 0:
        save_file(alone.state_dict(), path)
    sw.world(job.device_type).barrier()
    with torch.device("meta"):
        model = plain.Net().bfloat16()
    for each in (model, alone):
        each.stem.weight.register_hook(normalize)
        each.head.weight.register_post_accumulate_grad_hook(clamp_sum)
    model, opt = job.prepare(model, sgd(model), weights=path, precision="fp32")
    job.run(model, opt)
    on_global_batch(alone, sgd(alone), job.size, range(3))
    job.assert_weights(model, alone)


def zero(param):
    param.grad.zero_()


@on_ranks(2, ["ddp", "fsdp", "zero1", "fairscale2"], ["cpu"])
def test_a_hook_runs_if_any_rank_used_the_weight_and_sees_the_weighted_mean(job):
    def hook_experts(model):
        for expert in model.experts:
            expert.weight.register_hook(normalize)  # which would make NaN of zeros

    model, opt = job.start(plain.Routed, find_unused=True)
    alone = job.build_alone(plain.Routed)
    hook_experts(model)
    hook_experts(alone)
    job.run(model, opt, backward=lambda loss: sw.backward(loss, weight=1 + 2 * job.rank))
    opt = sgd(alone)
    for step in range(3):
        first, second = batches_for(alone, step, 2)[0]
        ((alone(**first) + 3 * alone(**second)) / 4).backward()
        opt.step()
        opt.zero_grad()
    job.assert_weights(model, alone)


class Penalized(plain.Net):
    def loss(self, batch):
        return self(**batch) + self.stem.weight.square().sum() + self.head.weight.flip(1).cumsum(1).sum() / 100


@on_ranks(2, ["fsdp"], ["cpu"])
def test_a_hook_sees_what_the_loops_own_use_of_the_weight_adds(job):
    (model, opt), alone = job.start(Penalized), job.build_alone(Penalized)
    for each in (model, alone):
        each.stem.weight.register_hook(normalize)
        each.head.weight.register_hook(normalize)
    job.run(model, opt, [0], loss=Penalized.loss)
    (sum(alone.loss(batch) for batch in batches_for(alone, 0, 2)[0]) / 2).backward()
    sgd(alone).step()
    job.assert_weights(model, alone)


@on_ranks(2, DISTRIBUTED, ["cpu"])
def test_one_rank_alone_may_watch_and_all_may_add_hooks_later(job):
    (model, opt), alone, seen = job.start(plain.Net, accumulate=2, timeout=4), job.build_alone(plain.Net), []
    alone_opt, count = sgd(alone), len(list(alone.parameters()))
    if job.rank == 0:
        for param in model.parameters():
            param.register_hook(lambda gradient: seen.append(gradient.shape))
    job.run(model, opt, [0], accumulate=2)
    on_global_batch(alone, alone_opt, 2, [0], 2)
    for each in (model, alone):
        each.stem.weight.register_hook(normalize)
    job.run(model, opt, [1], accumulate=2)
    on_global_batch(alone, alone_opt, 2, [1], 2)
    job.assert_weights(model, alone)
    if job.rank == 0:
        assert len(seen) == 4 * count and set(seen) == {param.shape for param in alone.parameters()}


@on_ranks(2, ["ddp", "fsdp"])
def test_only_hooked_weights_cost_traffic_and_only_while_they_are_hooked(job):
    model, opt = job.start(plain.Net, audit=False)

    def cost():
        job.run(model, opt, [0])
        barriers = sw.world().control.barriers
        with job.counting() as counts:
            job.run(model, opt, [1])
        return counts["collectives"], sw.world().control.barriers - barriers

    collectives, barriers = cost()
    with model.stem.weight.register_hook(clamp):
        assert cost() == (collectives + 1, 2)
    assert cost() == (collectives, barriers) and barriers == 0


@on_ranks(2, ["ddp", "zero2"], ["cpu"])
def test_noise_keeps_the_ranks_alike_and_a_bad_result_is_named(job):
    model, opt = job.start(plain.Net)
    with model.stem.weight.register_hook(lambda gradient: gradient + torch.randn_like(gradient)):
        job.run(model, opt)
    job.weights(model)

    model, opt = job.start(plain.Net)
    with model.stem.weight.register_hook(torch.sum), refusal("a gradient hook on model.stem.weight", "shape (6, 6)"):
        job.run(model, opt)
    with refusal("a backward pass raised", "zero_grad()"):
        opt.step()
    model.zero_grad()
    job.run(model, opt)
    job.assert_weights(model, train_alone(plain.Net, 2))


class Sparse(plain.Net):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, plain.WIDTH, sparse=True)

    def features(self, x):
        return self.encode(x + self.table((x[:, 0] * 3).long() % 5))


@on_ranks(2, ["ddp"], ["cpu"])
def test_a_sparse_gradient_and_autograd_grad_reach_their_hooks(job):
    def prepared(model, prepare):
        model.table.weight.register_hook(lambda gradient: gradient / gradient.coalesce().values().norm())
        return prepare(model, torch.optim.SGD(model.parameters(), 0.1))

    model, opt = prepared(job.build(Sparse), job.prepare)
    alone, alone_opt = prepared(job.build_alone(Sparse), lambda *objects: objects)
    job.run(model, opt)
    on_global_batch(alone, alone_opt, 2, range(3))
    job.assert_weights(model, alone)
    model.head.weight.register_hook(torch.zeros_like)
    assert not torch.autograd.grad(model(**job.batch(model)), model.head.weight)[0].any()
    job.run(model, opt, [3])
