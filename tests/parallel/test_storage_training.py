"""Steps on parameters that tensor parallelism has split: optimizers, norms, hooks, and the script's own arithmetic."""

import pytest
import torch
from torch import nn

import shardwright as sw
from harness import adamw, assert_close, on_ranks, refusal, sgd, train_alone
from harness.oracle import batches_for
from zoo.fused import Fused
from zoo.optimizers import ClipsGlobally, PerTensor

SPLIT = {"tensor_parallel": 2}


def qkv(model):
    return model.blocks[0].attention.qkv.weight


def gradient_norm(job):
    model = job.build_alone(Fused)
    for batch in batches_for(model, 0, job.data_size)[0]:
        (model(**batch) / job.data_size).backward()
    return nn.utils.get_total_norm([param.grad for param in model.parameters()])


def check_norms(job, **options):
    clips = [
        lambda model: sw.clip_grad_norm_(model, 0.1),
        lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
        lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=False),
    ]
    model, opt = job.start(Fused, **options)
    assert qkv(model).to_local().numel() * 2 <= qkv(model).numel() + 14
    for clip in clips:
        opt.zero_grad()
        model(**job.batch(model)).backward()
        assert float(clip(model)) == pytest.approx(float(gradient_norm(job)), rel=1e-5)
    opt.step()
    job.assert_weights(model, train_alone(Fused, job.data_size, steps=1, max_grad_norm=0.1))


@on_ranks(2, ["fsdp"])
def test_the_gradient_norm_counts_replicas_once(job):
    check_norms(job, **SPLIT)


def fused_adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, fused=True)


def foreach_adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-3, foreach=True)


def adafactor(model):
    return torch.optim.Adafactor([param for param in model.parameters() if param.ndim == 2])


@pytest.mark.slow
@on_ranks(4, ["fsdp"], ["cpu"], timeout=120)
def test_parts_that_fsdp_shards_unevenly_or_replicates_train_as_in_one_process(job):
    check_norms(job, **SPLIT)
    job.assert_trains_as_alone(Fused, fused_adamw, **SPLIT, reshard="step", accumulate=2, max_grad_norm=0.1)
    job.assert_trains_as_alone(Fused, foreach_adam, **SPLIT, shard_size=1, max_grad_norm=0.1)
    job.assert_trains_as_alone(Fused, adafactor, **SPLIT, reshard="backward")


@pytest.mark.slow
@on_ranks(2, ["fsdp"], timeout=120)
def test_offloading_and_fp16_follow_the_split(job):
    job.assert_trains_as_alone(Fused, adamw, **SPLIT, offload="all", max_grad_norm=0.1)
    job.assert_trains_as_alone(Fused, adafactor, **SPLIT, offload="optimizer")

    model, opt = job.start(Fused, **SPLIT, precision="fp16")
    before = job.weights(model)
    sw.backward(model(**job.batch(model)) * 1e-3)
    if job.rank == 1:
        qkv(model).grad.to_local()[0, 0] = torch.inf
    opt.step()
    assert not opt.stepped
    assert_close(job.weights(model), before, 0)
    opt.zero_grad()
    sw.backward(model(**job.batch(model)) * 1e-3)
    opt.step()
    assert opt.stepped


@on_ranks(2, ["fsdp"], ["cpu"])
def test_an_optimizer_that_needs_whole_tensors_gets_them_or_is_refused(job):
    model, _ = job.assert_trains_as_alone(Fused, adafactor, **SPLIT)
    model(**job.batch(model)).backward()
    with refusal("tensor_parallel splits model.blocks.0.attention.qkv.weight", "Pass it to prepare()"):
        adafactor(model).step()
    with refusal("ClipsGlobally needs whole", "max_grad_norm="):
        job.start(Fused, lambda model: ClipsGlobally(model.parameters()), **SPLIT)


class Rounding(PerTensor):
    """Draws for each element, as stochastic rounding does."""

    def direction(self, param, group, place):
        return param.grad + 1e-9 * torch.randn_like(param)


@on_ranks(2, ["fsdp"], ["cpu"])
def test_an_optimizer_that_draws_leaves_the_groups_streams_and_replicas_equal(job):
    model, opt = job.start(Fused, lambda model: Rounding([p for p in model.parameters() if p.ndim]), **SPLIT)
    job.run(model, opt, range(2))
    first, second = sw.world().control.gather("draw", torch.rand(1).item())
    assert first == second and replicas_are_equal(model)


class Routed(Fused):
    """Some batches skip a block."""

    def forward(self, input_ids, labels=None):
        x = self.blocks[0](self.embed(input_ids))
        if input_ids[0, 0] % 2:
            x = self.blocks[1](x)
        return (self.head(x) * self.temperature).square().mean()


@pytest.mark.slow
@on_ranks(4, ["fsdp"], ["cpu"])
def test_a_batch_group_may_skip_a_split_block(job):
    job.assert_trains_as_alone(Routed, lambda model: sgd(model, 0.01), **SPLIT, find_unused=True)


def penalized(model, batch):
    weight = qkv(model)
    return model(**batch) + weight.square().sum() * 0.01 + weight[:7].sum() * 0.1 + (weight.T @ weight).mean()


def edit(model):
    with torch.no_grad():
        qkv(model)[2:8] = 0.25
        qkv(model).mul_(torch.linspace(0.5, 1, 18, device=qkv(model).device)[:, None])
        model.blocks[1].mlp.down.weight[:, 3:6] *= 2
    scale = torch.linspace(0, 1, 18, device=qkv(model).device)[:, None]
    qkv(model).register_hook(lambda gradient: gradient * scale)


def check_reads_and_edits(job):
    model, opt = job.start(Fused, **SPLIT)
    alone = job.build_alone(Fused)
    edit(model)
    edit(alone)
    job.run(model, opt, range(2), loss=penalized)
    job.run_alone(alone, alone_opt := sgd(alone), range(2), loss=penalized)
    job.assert_weights(model, alone)
    momentum = opt.state[qkv(model)]["momentum_buffer"].full_tensor()
    torch.testing.assert_close(momentum.cpu(), alone_opt.state[qkv(alone)]["momentum_buffer"])


@on_ranks(2, ["fsdp"], ["cpu"])
def test_the_script_reads_edits_and_hooks_a_fused_weight_in_its_original_order(job):
    check_reads_and_edits(job)


@pytest.mark.slow
@on_ranks(4, ["fsdp"])
def test_the_script_reads_edits_and_hooks_parts_that_are_sharded(job):
    check_reads_and_edits(job)


class WithMethods(Fused):
    def penalty(self, x):
        return (x @ qkv(self).T)[:, 4:9].square().mean()

    def shrink(self, factor):
        qkv(self).data[3:11].mul_(factor)


@on_ranks(2, ["fsdp"], ["cpu"])
def test_a_method_of_the_model_uses_a_split_weight_as_a_whole_one(job):
    def loss(model, batch):
        model.shrink(torch.tensor(0.9))
        return model(**batch) + model.penalty(torch.ones(2, 7))

    job.assert_trains_as_alone(WithMethods, loss=loss, **SPLIT)


@on_ranks(2, ["fsdp"], ["cpu"])
def test_an_edit_that_a_split_layer_makes_to_its_own_weight_is_kept(job):
    def shrink(layer, _args):
        layer.weight.data.mul_(0.9)

    model, opt = job.start(Fused, **SPLIT)
    alone = job.build_alone(Fused)
    for each in (model, alone):
        each.blocks[0].attention.qkv.register_forward_pre_hook(shrink)
    job.run(model, opt, range(2))
    job.assert_weights(model, job.run_alone(alone, sgd(alone), range(2)))


class Jitter(torch.autograd.Function):
    """A backward kernel whose last bits differ from rank to rank, as those of one that adds atomically do."""

    @staticmethod
    def forward(ctx, x, size):
        ctx.size = size
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        noise = torch.randn(gradient.shape, generator=torch.Generator().manual_seed(sw.world().rank))
        return gradient * (1 + ctx.size * noise.to(gradient.device)), None


def replicas_are_equal(model):
    shards = [model.embed.weight.to_local().tolist(), model.blocks[0].norm.weight.to_local().tolist()]
    first, second = sw.world().control.gather("replicas", shards)
    return first == second


@on_ranks(2, ["fsdp"])
def test_replicas_never_drift_and_cost_a_collective_only_where_kernels_differ(job):
    model, opt = job.start(Fused, lambda model: torch.optim.Adam(model.parameters()), **SPLIT)
    jitter = [0.0]
    model.embed.register_forward_hook(lambda _module, _args, output: Jitter.apply(output, jitter[0]))

    def collectives_of_step(step):
        model(**job.batch(model, step)).backward()
        if job.device_type != "sim":
            opt.step()
            return opt.zero_grad()
        with job.counting() as counts:
            opt.step()
        opt.zero_grad()
        return counts["collectives"]

    job.run(model, opt, range(2))
    assert collectives_of_step(2) in (0, None) and replicas_are_equal(model)
    jitter[0] = 1e-3
    job.run(model, opt, [3])
    assert collectives_of_step(4) in (1, None) and replicas_are_equal(model)


@pytest.mark.slow
@on_ranks(4, ["fsdp"], ["cpu"])
def test_the_audit_names_a_replica_that_differs(job):
    for options, name, rank in [({}, "embed.weight", 2), ({"shard_size": 1}, "blocks.0.attention.qkv.weight", 1)]:
        model, opt = job.start(Fused, **SPLIT, **options)
        if job.rank == 3:
            model.get_parameter(name).to_local().detach().add_(0.01)
        with refusal("the audit of step 1", name.partition("0.")[2] or name, f"on rank 3 against rank {rank}"):
            job.run(model, opt, [0])
