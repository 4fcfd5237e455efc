"""`generate` on sharded weights gathers them once for the call, and gives the tokens of one process."""

import pytest
import torch
from torch import nn

import shardwright as sw
from harness import SHARDED_WEIGHTS, on_ranks, refusal, sgd, train_alone
from zoo import real
from zoo.plain import Net

GREEDY = {"do_sample": False, "eos_token_id": None}


class Chat(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = real.llama()
        self.batch = self.body.batch

    def forward(self, **batch):
        return self.body(**batch)

    def answer(self, input_ids, **settings):
        return self.body.generate(input_ids, **settings)


WAYS = [
    (real.llama, lambda model: model.generate),
    (real.lora, lambda model: model.generate),
    (Chat, lambda model: model.body.generate),
    (Chat, lambda model: model.answer),
]


def check_tokens(job, model, alone, method):
    """Each rank has its own prompt and length. Returns the count of collectives."""
    prompt, settings = job.batch(model)["input_ids"], {**GREEDY, "max_new_tokens": 2 + 2 * job.rank}
    on_device = prompt.to(job.device)
    with job.counting() as counts:
        tokens = method(model)(input_ids=on_device, **settings)
    assert tokens.tolist() == method(alone)(input_ids=prompt, **settings).tolist()
    return counts["collectives"]


@on_ranks(2, SHARDED_WEIGHTS)
def test_one_collective_however_many_tokens(job):
    for make, method in WAYS:
        (model, opt), alone = job.start(make), job.build_alone(make)
        alone_opt = sgd(alone)
        for step in range(2):
            count = check_tokens(job, model, alone, method)
            # In a method ZeRO-3 first runs the root's hooks, which compare the ranks' traces.
            assert count == 1 or (job.engine == "zero3" and method is WAYS[-1][1] and count in (3, 7))
            job.run(model, opt, [step])
            job.run_alone(alone, alone_opt, [step])
        job.assert_weights(model, alone)


@on_ranks(2, SHARDED_WEIGHTS)
def test_all_ranks_gather_for_each_token_if_one_has_no_room(job):
    from shardwright.engines.whole import generate

    with pytest.MonkeyPatch.context() as patch:
        if job.rank == 1:
            patch.setattr(generate, "_SHARE_OF_FREE_MEMORY", 0)
        for make, method in WAYS[1:3]:
            model, _ = job.start(make)
            assert check_tokens(job, model, job.build_alone(make), method) > 4


class Sampler(Net):
    def generate(self, x, steps=2, train=False, edit=False):
        with torch.set_grad_enabled(train):
            for _ in range(steps):
                x = self.encode(x).tanh()
            if edit:
                self.stem.bias.data.zero_()
        return x


@on_ranks(2, SHARDED_WEIGHTS)
def test_a_models_own_generate(job):
    def loss(model, batch):
        return model.generate(batch["x"], steps=1, train=True).square().mean() + model(**batch)

    model, opt = job.start(Sampler)
    job.run(model, opt, loss=loss)
    alone = train_alone(Sampler, job.size, loss=loss)
    x = job.batch(model)["x"]
    with job.counting() as counts, torch.inference_mode():
        found = model.generate(x, steps=1 + job.rank)
    assert counts["collectives"] == 1
    torch.testing.assert_close(found.cpu(), alone.generate(x, steps=1 + job.rank))
    with refusal("model.generate() edits model.stem.bias", "sw.unsharded"):
        model.generate(x, edit=True)
    job.assert_weights(model, alone)
    with sw.unsharded(model):
        if job.rank == 0:
            model.generate(x, edit=True)
    alone.generate(x, edit=True)
    job.assert_weights(model, alone)
