"""With `find_unused`, ranks may run different blocks. FSDP still gathers one at a time."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

import shardwright as sw
from harness import DISTRIBUTED, batches_for, on_ranks, refusal, sgd, train_alone
from harness.oracle import loss_of
from zoo import plain, real

TAKE_FIND_UNUSED = [engine for engine in DISTRIBUTED if engine != "zero3"]


class Seeing(plain.Net):
    """Has a tower for the batches with an image. The tower is declared last, and runs first."""

    def __init__(self):
        super().__init__()
        self.tower = nn.Sequential(plain.Block(), plain.Block())

    def batch(self, generator):
        step, rank = generator.initial_seed() // 1000, generator.initial_seed() % 10
        image = torch.randn(4, plain.WIDTH, generator=generator)
        return {**super().batch(generator), "image": image if rank == step % 3 or step > 2 else None}

    def forward(self, x, y, image):
        return super().forward(x if image is None else x + self.tower(image), y)


class DropsLayers(plain.Net):
    """Each micro-batch runs some of the blocks, in an order of its own, and some of them twice."""

    def __init__(self):
        super().__init__()
        self.blocks.extend(plain.Block() for _ in range(2))

    def batch(self, generator):
        count = int(torch.randint(5, (), generator=generator))
        return {**super().batch(generator), "order": torch.randint(4, (count,), generator=generator).tolist()}

    def forward(self, x, y, order):
        x = self.stem(x)
        for index in order:
            x = self.blocks[index](x)
        return (self.head(x) - y).square().mean() / 4


@on_ranks(2, TAKE_FIND_UNUSED)
def test_layers_may_be_dropped_with_activation_checkpointing(job):
    job.assert_trains_as_alone(DropsLayers, find_unused=True, activation_checkpointing=True, accumulate=2)


@pytest.mark.slow
@on_ranks(4, ["fsdp"], options=[{"shard_size": 2}, {"offload": "all"}])
def test_so_they_may_on_more_ranks(job, options):
    job.assert_trains_as_alone(DropsLayers, find_unused=True, **options)


@on_ranks(2, ["fsdp"])
def test_a_tower_may_be_skipped_at_no_cost_in_collectives_or_memory(job):
    model, opt = job.assert_trains_as_alone(Seeing, find_unused=True, audit=False)
    blocks, gathered = [*model.tower, *model.blocks], []
    for block in blocks:
        block.norm.register_forward_hook(
            lambda *_: gathered.append(sum(not isinstance(next(each.parameters()), DTensor) for each in blocks))
        )
    with job.counting() as all_see:
        job.run(model, opt, [3])
    with job.counting() as one_sees:
        job.run(model, opt, [0])
    assert one_sees["collectives"] == all_see["collectives"] and set(gathered) == {1}

    alone = job.build_alone(Seeing)
    alone.load_state_dict(job.weights(model))
    with torch.inference_mode():
        torch.testing.assert_close(model.eval()(**job.batch(model)).cpu(), alone(**job.batch(model)))


class DropsBeforeNorm(DropsLayers):
    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.BatchNorm1d(plain.WIDTH), self.head)


@on_ranks(2, ["fsdp"], ["cpu"])
def test_other_collectives_of_the_pass_wait_for_the_slowest_rank(job):
    """Those of a synchronized batch norm, of a second model, of a tensor outside both, and of a hook."""

    def start(build, prepare):
        first, second, gain = build(DropsBeforeNorm), build(DropsLayers), nn.Parameter(torch.ones(()))
        first.blocks[1].up.weight.register_hook(lambda gradient: gradient * 2)
        opt = torch.optim.SGD([*first.parameters(), *second.parameters(), gain], 0.1)
        return *prepare(first, second, opt), gain

    def second_loss(model, batch, gain):
        return model(**{**batch, "x": batch["x"] * gain})

    first, second, opt, gain = start(
        job.build, lambda *given: job.prepare(*given, find_unused=True, sync_batchnorm=True)
    )
    *alone, alone_opt, alone_gain = start(job.build_alone, lambda *given: given)
    for step in range(3):
        batch = job.batch(first, step)
        (first(**batch) + second_loss(second, batch, gain)).backward()
        batches = batches_for(first, step, 2)[0]
        features = [alone[0].stem(each["x"]) for each in batches]
        for rank, each in enumerate(batches):
            for index in each["order"]:
                features[rank] = alone[0].blocks[index](features[rank])
        loss = (alone[0].head(torch.cat(features)) - torch.cat([each["y"] for each in batches])).square().mean() / 4
        (loss + sum(second_loss(alone[1], each, alone_gain) for each in batches) / 2).backward()
        for each in (opt, alone_opt):
            each.step()
            each.zero_grad()
    job.assert_weights(first, alone[0])
    job.assert_weights(second, alone[1])
    torch.testing.assert_close(gain, alone_gain)


@on_ranks(2, ["fsdp"], ["cpu"], fresh=True)
def test_a_rank_that_skips_the_whole_pass_is_named(job):
    model, _ = job.start(Seeing, find_unused=True)
    with refusal("FSDP's choice of the next block"):
        job.run(model, sgd(model), [0]) if job.rank else sw.world().barrier()


IMAGE = 50


def llava():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**real.VISION),
        text_config=transformers.LlamaConfig(**real.TEXT),
        image_token_index=IMAGE,
    )
    model = transformers.LlavaForConditionalGeneration(config)
    model.batch = sometimes_an_image
    return model


def sometimes_an_image(generator):
    step, rank = generator.initial_seed() // 1000, generator.initial_seed() % 10
    batch = real.tokens(generator)
    if rank == step:
        tokens = torch.cat([torch.full((2, 4), IMAGE), batch["input_ids"]], 1)
        return {"input_ids": tokens, "labels": tokens, "pixel_values": torch.randn(2, 3, 8, 8, generator=generator)}
    return batch


def frozen_tower():
    model = llava()
    model.model.vision_tower.requires_grad_(False)
    return model


def reentrant_lora():
    base = llava()
    base.gradient_checkpointing_enable({"use_reentrant": True})
    model = real.lora_of(base)
    model.batch = sometimes_an_image
    return model


@pytest.mark.slow
@on_ranks(2, ["ddp", "fsdp", "zero2"], ["cpu"], make=[llava, frozen_tower, reentrant_lora])
def test_a_batch_without_images_on_one_rank(job, make):
    model, opt = job.start(make, find_unused=True, activation_checkpointing=make is llava)
    job.run(model, opt)
    alone = train_alone(make, job.size)
    job.assert_weights(model, alone)
    batch = job.batch(model)
    torch.testing.assert_close(loss_of(model.eval()(**batch)), loss_of(alone.eval()(**batch)))
    del batch["labels"]
    settings = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "suppress_tokens": [IMAGE]}
    assert torch.equal(model.generate(**batch, **settings), alone.generate(**batch, **settings))
