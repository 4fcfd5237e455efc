"""Weights and gradients that a script keeps, from before `prepare`, from inside a pass, or past `zero_grad`."""

import torch
from safetensors.torch import load_file, save_file
from torch import nn

import shardwright as sw
from harness import SHARDED_WEIGHTS, assert_close, on_ranks, refusal, sgd
from zoo.plain import Net

DATA = torch.randn(6, 4, 6, generator=torch.Generator().manual_seed(1))
DEVICES = ["cpu", "sim"]


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(2))
        self.head, self.gain = nn.Linear(6, 3), nn.Parameter(torch.tensor(1.5))

    def features(self, x):
        return self.blocks[1](self.blocks[0](x)) * self.gain

    def forward(self, x):
        return (self.head(self.features(x)) - 1).square().mean()


def assert_same(job, script, make=Scaled):
    """`script(model, prepare, batches)` runs once in plain PyTorch on whole batches, and once on this rank's."""
    alone, model = job.build_alone(make), job.build(make)
    script(alone, lambda: (alone, sgd(alone)), DATA)
    mine = [batch.chunk(job.size)[job.rank].to(job.device) for batch in DATA]
    script(model, lambda: job.prepare(model, sgd(model)), mine)
    job.assert_weights(model, alone)


class Cubes(torch.autograd.Function):
    """Uses `torch.func` inside, as chunked losses do."""

    @staticmethod
    def forward(ctx, weight):
        gradient, value = torch.func.grad_and_value(lambda w: (w @ torch.ones_like(w).T).pow(3).mean())(weight)
        ctx.save_for_backward(gradient)
        return value

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


@on_ranks(2, ["fsdp"], DEVICES)
def test_parameters_that_were_listed_before_prepare_are_the_models(job):
    def script(model, prepare, batches):
        params, head = list(model.parameters()), model.head.weight
        head.register_hook(lambda gradient: gradient + 0.1 * head.data)
        model, opt = prepare()
        for x in batches[:3]:
            (model(x) + 0.05 * sum(p.square().sum() for p in params) + Cubes.apply(head)).backward()
            nn.utils.clip_grad_norm_(params, 0.5)
            opt.step()
            opt.zero_grad()
            head.data[1] = 0.01 * head.norm().item()

    assert_same(job, script)


@on_ranks(2, ["fsdp"], DEVICES)
def test_a_weight_that_a_forward_hook_kept_outlives_its_block(job):
    def script(model, prepare, batches):
        kept = []
        model.blocks[0][0].register_forward_hook(lambda layer, *_: kept.append(layer.weight))
        model, opt = prepare()
        for x in batches[:3]:
            (model(x) + 0.1 * kept[-1].square().sum()).backward()
            opt.step()
            opt.zero_grad()
            kept[0].data.mul_(0.9)

    assert_same(job, script)


class ReturnsItsHead(Scaled):
    def forward(self, x):
        return self.features(x), self.head.weight, self.head.bias


@on_ranks(2, SHARDED_WEIGHTS, DEVICES)
def test_a_weight_that_the_forward_returns_serves_a_loss(job):
    def script(model, prepare, batches):
        model, opt = prepare()
        for x in batches[:3]:
            nn.functional.linear(*model(x)).square().mean().backward()
            opt.step()
            opt.zero_grad()

    assert_same(job, script, ReturnsItsHead)


@on_ranks(2, ["ddp", "fairscale1", "fsdp"], DEVICES, habit=["assigns .data", "keeps them"])
def test_gradients_do_not_show_the_engines_buffers(job, habit):
    def script(model, prepare, batches):
        model, opt = prepare()
        for x, other in zip(batches[:3], batches[3:], strict=True):
            model(x).backward()
            if habit == "assigns .data":
                for param in model.parameters():
                    param.grad.data = param.grad.data.clamp(-0.05, 0.05)
            else:
                earlier = [param.grad.detach() for param in model.parameters()]
                opt.zero_grad()
                model(other).backward()
                for param, gradient in zip(model.parameters(), earlier, strict=True):
                    param.grad.sub_(gradient, alpha=0.5)
            opt.step()
            opt.zero_grad()

    assert_same(job, script)


@on_ranks(2, ["ddp"], DEVICES, set_to_none=[True, False])
def test_a_bucket_stays_where_it_is_in_a_plain_loop(job, set_to_none):
    model, opt = job.start(Net)
    addresses = set()
    for step in range(4):
        model(**job.batch(model, step)).backward()
        addresses.add(model.head.weight.grad.data_ptr())
        opt.step()
        opt.zero_grad(set_to_none)
    assert len(addresses) == 1


@on_ranks(2, ["ddp", *SHARDED_WEIGHTS], ["cpu"])
def test_hooks_that_are_set_inside_unsharded_stay_until_they_are_removed(job):
    def script(model, prepare, batches):
        model, opt = prepare()
        with sw.unsharded(model):
            mask = model.head.weight.detach() > 0
            handle = model.head.weight.register_hook(lambda gradient: gradient * mask)
        for step, x in enumerate(batches[:3]):
            model(x).backward()
            opt.step()
            opt.zero_grad()
            if step == 1:
                handle.remove()

    assert_same(job, script)


@on_ranks(2, SHARDED_WEIGHTS, ["cpu"])
def test_a_loss_from_inside_unsharded_is_refused_after_it(job):
    model = job.prepare(job.build(Scaled))
    with sw.unsharded(model):
        penalty = model.head.weight.square().sum()
    with refusal("the copy of model.head.weight", "outside the block"):
        penalty.backward()


@on_ranks(2, ["zero3"], ["cpu"])
def test_zero3_refuses_an_empty_weight_to_a_custom_function(job):
    with refusal("a custom autograd Function", "model.head.weight", "a method of the model"):
        Cubes.apply(job.prepare(job.build(Scaled)).head.weight)


@on_ranks(2, ["fsdp"], ["cpu"])
def test_a_shard_cannot_become_a_plain_tensors_data(job):
    model, plain = job.prepare(job.build(Scaled)), torch.zeros(3, 6)
    with refusal("model.head.weight", "full_tensor()"):
        plain.data = model.head.weight.data.clone()
    plain.data = model.head.weight.data.full_tensor()
    assert torch.equal(plain, job.build_alone(Scaled).head.weight)


@on_ranks(2, ["fsdp"], ["cpu"])
def test_safetensors_writes_the_values_behind_each_address(job):
    model, file = job.prepare(job.build(Scaled)), job.folder / f"{job.rank}.safetensors"
    for state in (model.state_dict(), dict(model.named_parameters())):
        save_file(state, file)
        assert_close(load_file(file), job.build_alone(Scaled).state_dict(), 0)


@on_ranks(2, ["fsdp"], ["cpu"])
def test_two_weights_never_show_one_address(job):
    model = job.prepare(job.build(lambda: nn.Sequential(*(nn.Linear(4, 4) for _ in range(20)))))
    for tensors in (list(model.state_dict().values()), list(model.parameters())):
        assert len({tensor.storage().data_ptr() for tensor in tensors}) == 40
