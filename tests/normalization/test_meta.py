"""Models on the meta device are filled from files, from rank 0 or by their own initializers."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import shardwright as sw
from harness import ALL, assert_close, on_ranks, refusal, sgd, train_alone
from zoo import plain, real
from zoo.plain import Net


def on_meta(make):
    with torch.device("meta"):
        return make()


def written(job, write):
    if job.rank == 0:
        write()
    sw.world(job.device_type).barrier()


@on_ranks(2, ALL, form=["sharded folder", "torch file"])
def test_a_meta_llama_trains_from_its_weights_and_stays_tied(job, form):
    source = job.folder / "model.pt" if form == "torch file" else job.folder
    model = job.build_alone(real.llama)
    written(
        job,
        lambda: (
            model.save_pretrained(source, max_shard_size=4000)
            if source.is_dir()
            else torch.save(model.state_dict(), source)
        ),
    )
    model, opt = job.start(lambda: on_meta(real.llama), weights=source)
    job.run(model, opt)
    job.assert_weights(model, train_alone(real.llama, job.size))


@on_ranks(
    2, ["fsdp", "zero3"], ["cpu"], make=[real.gpt2, real.t5, real.bert, real.vit, real.clip, real.mixtral, real.unet]
)
def test_keys_that_a_library_renames_on_loading_are_found(job, make):
    expected = job.build_alone(make)
    written(job, lambda: expected.save_pretrained(job.folder))
    model = job.prepare(on_meta(make), weights=job.folder)
    job.assert_weights(model, expected, 0)
    torch.testing.assert_close(*(real.loss_of_any(each, job.batch(each)) for each in (model, expected)))


@on_ranks(2, ["fsdp"])
def test_missing_extra_and_misshapen_keys_are_listed(job):
    state = {**Net().state_dict(), "spare": torch.zeros(1), "head.bias": torch.zeros(2)}
    del state["stem.weight"]
    written(job, lambda: save_file(state, job.folder / "w.safetensors"))
    model = on_meta(Net)
    with refusal("Missing from the file: stem.weight", "Not in the model: spare", "head.bias ((2,) in the file"):
        job.prepare(model, weights=job.folder / "w.safetensors")
    assert all(weight.is_meta for weight in model.parameters())


@on_ranks(2, ALL)
def test_weights_that_rank_0_alone_holds_reach_the_others(job):
    make = plain.TiedAcrossBlocks
    model, opt = job.start(make if job.rank == 0 else lambda: on_meta(make))
    job.run(model, opt)
    job.assert_weights(model, train_alone(make, job.size))


@on_ranks(2, ["fsdp", "zero3"], one_rank=True, make=[Net, real.llama])
def test_without_weights_the_models_initializer_gives_the_same_start_on_every_engine(job, make):
    sharded, whole = (
        job.start(lambda: on_meta(make), **options)[0] for options in ({}, {"engine": "ddp", "zero_stage": None})
    )
    weights = job.weights(sharded)
    assert_close(weights, job.weights(whole), 0)
    assert all(value.isfinite().all() and (value.dim() < 2 or 0.005 < value.std() < 1) for value in weights.values())


@on_ranks(2, ["fsdp"])
def test_a_tensor_that_nothing_fills_is_refused_by_name(job):
    model = on_meta(Net)
    model.register_buffer("table", torch.ones(3, device="meta"), persistent=False)
    with refusal("nothing fills model.table"):
        job.prepare(model)


def large():
    return nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(24)))


def private_bytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("RssAnon"))


def assert_loads_a_third_at_most(job, make, layers_more=0):
    import os
    import threading

    if not os.path.exists("/proc/self/status"):
        pytest.skip("needs Linux's memory accounts")
    written(job, lambda: save_file(large().state_dict(), job.folder / "model.safetensors"))
    job.start(Net)
    model, samples, done = on_meta(make), [private_bytes()], threading.Event()

    def sample():
        while not done.wait(0.001):
            samples.append(private_bytes())

    threading.Thread(target=sample, daemon=True).start()
    job.prepare(model, sgd(model), weights=job.folder)
    done.set()
    assert max(samples) - samples[0] <= (0.33 * 24 + layers_more) * 2048 * 2048 * 4


@on_ranks(4, ["fsdp", "zero3"], ["cpu"], fresh=True)
def test_on_four_ranks_none_holds_more_than_a_third_of_the_model(job):
    assert_loads_a_third_at_most(job, large)


@pytest.mark.slow
@on_ranks(4, ["fsdp"], ["cpu"], fresh=True, env={"MALLOC_MMAP_THRESHOLD_": "1048576"})
def test_pissa_starts_with_a_few_layers_more_than_that(job):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=r"\d+", init_lora_weights="pissa_niter_1")
    assert_loads_a_third_at_most(job, lambda: peft.get_peft_model(large(), config), layers_more=6)
