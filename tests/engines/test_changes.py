"""A model that is changed after `prepare` is adopted or refused by name, and what is stored is the live one."""

import contextlib
import gc
import weakref

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import shardwright as sw
from harness import ALL, assert_close, on_ranks, refusal, sgd
from zoo import real
from zoo.plain import HiddenButTrained, Net

ADOPTING = [engine for engine in ALL if engine != "zero3"]


def new_head(seed):
    torch.manual_seed(100 + seed)
    return nn.Sequential(nn.Linear(6, 3), nn.Linear(3, 1))


@on_ranks(2, ADOPTING, trained_by=["a new optimizer", "a new group", "nothing"])
def test_a_new_head_starts_from_rank_0s_trains_and_is_stored(job, trained_by):
    def story(model, opt, seed, prepare, run):
        run(model, opt, [0])
        model.head = new_head(seed)
        if trained_by == "a new optimizer":
            opt = prepare(sgd(model))
        elif trained_by == "a new group":
            opt.add_param_group({"params": model.head.parameters()})
        run(model, opt, [1, 2])
        return model, opt

    model, opt = story(*job.start(Net), job.rank, job.prepare, job.run)
    alone = job.build_alone(Net)
    alone, alone_opt = story(alone, sgd(alone), 0, lambda opt: opt, job.run_alone)
    job.assert_weights(model, alone)
    sw.export(model, job.folder / "export")
    assert_close(load_file(job.folder / "export/model.safetensors"), alone.state_dict())

    sw.save(job.folder / "run", model, opt)
    model, opt = story(*job.start(Net), 7, job.prepare, lambda *_: None)
    sw.load(job.folder / "run", model, opt)
    job.run(model, opt, [3])
    job.assert_weights(model, job.run_alone(alone, alone_opt, [3]))


@on_ranks(2, ["single", "ddp", "fsdp"], ["cpu"])
def test_an_unprepared_optimizer_trains_a_new_head_too_and_an_ema_averages_it(job):
    model, alone = job.prepare(job.build(Net)), job.build_alone(Net)
    model.head, alone.head = new_head(job.rank), new_head(0)
    ema, start = sw.EMA(model, 0.5), {key: value.clone() for key, value in alone.state_dict().items()}
    job.run(model, sgd(model))
    job.assert_weights(model, job.run_alone(alone, sgd(alone)))
    ema.update()
    with ema.applied():
        job.assert_weights(model, {key: (value + start[key]) / 2 for key, value in alone.state_dict().items()})
    model.head = new_head(0)
    with refusal("model.head.0.weight", "after this EMA was built"):
        ema.update()


@on_ranks(2, ["ddp", "fsdp"], ["cpu"])
def test_adapters_that_are_injected_after_prepare_train(job):
    def inject(model, seed):
        import peft

        torch.manual_seed(seed)
        peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["up"], init_lora_weights=False), model)
        return model

    model, alone = job.prepare(job.build(Net)), inject(job.build_alone(Net), 0)
    inject(sw.unwrap(model), job.rank)
    job.run(model, job.prepare(sgd(model)))
    job.assert_weights(model, job.run_alone(alone, sgd(alone)))


@on_ranks(2, ["zero3"], ["cpu"])
def test_zero_3_refuses_a_new_head_and_still_stores_it(job):
    (model, opt), alone = job.start(Net), job.build_alone(Net)
    model.head, alone.head = new_head(job.rank), new_head(0)
    with refusal("model.head.0.weight", "after prepare()", "engine='fsdp'"):
        job.run(model, opt)
    job.assert_weights(model, alone, 0)


@on_ranks(2, ["fsdp"], ["cpu"])
def test_fsdp_refuses_a_weight_that_is_replaced_inside_its_module(job):
    model, opt = job.start(Net)
    model.head.weight = nn.Parameter(torch.ones(1, 6))
    with refusal("model.head.weight was replaced", "replace the whole module"):
        job.run(model, opt)


@on_ranks(2, ["single", "ddp", "zero2"], ["cpu"])
def test_resized_embeddings_are_stored_and_train_or_are_refused(job):
    (model, opt), alone = job.start(real.llama), job.build_alone(real.llama)
    for each in (model, alone):
        torch.manual_seed(1)
        each.resize_token_embeddings(60, mean_resizing=False)
    job.assert_weights(model, alone, 0)
    sw.save(job.folder, model)
    loaded = real.llama(vocab_size=60)
    sw.load(job.folder, loaded)
    assert_close(loaded.state_dict(), alone.state_dict(), 0)
    if job.engine == "single":
        job.run(model, opt)
        job.assert_weights(model, job.run_alone(alone, sgd(alone)))
    else:
        with refusal("embed_tokens.weight was resized", "(60, 16)", "before prepare()"):
            job.run(model, opt)


@on_ranks(2, ["single", "ddp", "fsdp"], ["cpu"])
def test_a_module_that_is_replaced_inside_a_list_is_followed_too(job):
    (model, _), alone = job.start(HiddenButTrained), job.build_alone(HiddenButTrained)
    for each, seed in ((model, job.rank), (alone, 0)):
        torch.manual_seed(seed)
        each.layers[1] = nn.Linear(6, 6)
    job.assert_weights(model, alone, 0)
    job.run(model, job.prepare(torch.optim.SGD(model.layers[1].parameters(), 0.1)))
    job.assert_weights(model, job.run_alone(alone, torch.optim.SGD(alone.layers[1].parameters(), 0.1)))


@on_ranks(2, ["single", "ddp", "zero1"], ["cpu"], part=["", "head"], fresh=True)
def test_a_cast_that_is_undone_is_right_or_refused(job, part):
    model, opt = job.start(Net)
    sw.backward(model(**job.batch(model)), weight=3)
    opt.zero_grad()
    model.get_submodule(part).double().float()
    with refusal("moved or cast after prepare()", "precision=") if job.size > 1 else contextlib.nullcontext():
        job.run(model, opt, backward=lambda loss: sw.backward(loss, weight=3))
        job.assert_weights(model, job.run_alone(alone := job.build_alone(Net), sgd(alone)))


class Lazy(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("first", None)


@on_ranks(2, ["single", "ddp", "zero3"])
def test_buffers_that_come_late_are_saved_and_loaded(job):
    model, _ = job.start(Lazy)
    model.first = torch.arange(3.0, device=job.device)
    model.register_buffer("second", torch.ones(2, device=job.device))
    sw.save(job.folder, model)
    model, _ = job.start(Lazy)
    model.register_buffer("second", torch.zeros(2, device=job.device))
    sw.load(job.folder, model)
    assert (model.first.tolist(), model.first.device, model.second.tolist()) == ([0, 1, 2], job.device, [1, 1])


@on_ranks(2, ["single", "ddp"], ["cpu"])
def test_a_trainable_weight_that_looks_quantized_is_saved_and_exported(job):
    bnb = pytest.importorskip("bitsandbytes")

    def make(seed):
        torch.manual_seed(seed)
        return nn.Sequential(bnb.nn.Linear8bitLt(4, 4, has_fp16_weights=True))

    model = job.prepare(make(0))
    sw.save(job.folder / "run", model)
    sw.export(model, job.folder / "export")
    model = job.prepare(make(1))
    sw.load(job.folder / "run", model)
    assert torch.equal(model[0].weight.data, make(0)[0].weight.data)
    assert torch.equal(load_file(job.folder / "export/model.safetensors")["0.weight"], make(0)[0].weight.data)


@on_ranks(2, ["ddp", "fairscale1"], ["cpu"])
def test_under_ddp_every_kind_of_name_is_the_modules_own(job):
    (model, _), alone = job.start(Net), job.build_alone(Net)
    for listing in ("named_parameters", "named_modules", "named_children"):
        assert [name for name, _ in getattr(model, listing)()] == [name for name, _ in getattr(alone, listing)()]
    assert model.module is sw.unwrap(model) and model.get_submodule("blocks.1") is model.module.blocks[1]
    assert not (model.eval().training or model.module.training or model.head.training)
    assert model.train().training and model.module.training


@on_ranks(2, ["ddp"], ["cpu"])
def test_ddp_keeps_nothing_from_a_step(job):
    model, opt = job.start(Net)
    job.run(model, opt, range(2))
    held = model.head.weight._use_count()
    job.run(model, opt, range(5))
    assert model.head.weight._use_count() == held


@on_ranks(2, ALL, ["cpu"])
def test_a_deleted_model_is_freed(job):
    model, opt = job.start(Net)
    job.run(model, opt, [0])
    alive = weakref.ref(sw.unwrap(model))
    del model, opt
    gc.collect()
    assert alive() is None


@on_ranks(2, ["single", "ddp", "zero2"], ["cpu"])
def test_a_removed_heads_last_gradient_is_not_in_the_models_norm(job):
    def make():
        return nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 1))

    model, alone, x = job.prepare(job.build(make)), job.build_alone(make), torch.ones(6)
    for each in (model, alone):
        each(x).sum().backward()
        each[-1] = new_head(0)
        opt = job.prepare(sgd(model)) if each is model else sgd(alone)
        opt.zero_grad()
        each(x).sum().backward()
    torch.testing.assert_close(sw.clip_grad_norm_(model, 1), nn.utils.clip_grad_norm_(alone.parameters(), 1))


@on_ranks(2, ["fsdp"], ["cpu"])
def test_fsdp_refuses_a_parametrization_after_prepare(job):
    model = job.prepare(job.build(Net))
    nn.utils.parametrizations.weight_norm(model.stem)
    with refusal("made from a sharded weight", "before prepare()"):
        job.prepare(sgd(model))


@on_ranks(2, ["ddp", "fsdp", "zero3"], ["cpu"])
def test_a_part_of_a_prepared_model_is_stored_whole(job):
    (model, _), expected = job.start(Net), job.build_alone(Net).blocks[1].state_dict()
    sw.export(model.blocks[1], job.folder)
    assert_close(load_file(job.folder / "model.safetensors"), expected, 0)
    assert_close(sw.world().control.broadcast(sw.state_dict(model.blocks[1])), expected, 0)
