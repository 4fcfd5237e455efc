"""What scripts do with a model once a trainer has trained it: save its state dict, or train it in another stage."""

from types import SimpleNamespace

import pytest
import torch

import shardwright as sw
from harness import ALL, assert_close, on_ranks, refusal
from zoo import real
from zoo.trainers import arguments, causal

transformers = pytest.importorskip("transformers")


@on_ranks(2, ["ddp", "fsdp", "zero3"], ["cpu", "sim"])
def test_a_state_dict_that_all_ranks_take_and_the_main_rank_saves(job):
    pair = causal(job, max_steps=2)
    ours = pair.ours()
    with pair.stock() as stock:
        stock.train()
        stock.train()
    for _ in range(2):
        ours.train()
        state = ours.model.state_dict()
    assert state["lm_head.weight"].data_ptr() == state["model.embed_tokens.weight"].data_ptr()
    if ours.args.should_save:
        ours._save(job.folder / "saved", state_dict={key: value.cpu() for key, value in state.items()})
        saved = transformers.AutoModelForCausalLM.from_pretrained(job.folder / "saved")
        assert_close(saved.state_dict(), stock.model.state_dict())
    if job.shards_weights and job.size > 1:
        ours.train()
        ours.model.load_state_dict(state)
        assert_close(job.weights(ours.model), stock.model.state_dict())
        with pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
            state["lm_head.weight"].zero_()


@on_ranks(2, ["fsdp", "zero3"], ["cpu"])
def test_a_state_dict_that_one_host_has_no_room_for_is_not_gathered(job):
    ours = causal(job, max_steps=1).ours()
    ours.train()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=job.rank * 2**40))
        if job.engine == "fsdp":
            assert ours.model.state_dict()["lm_head.weight"].to_local().shape[0] < real.TEXT["vocab_size"]
        else:
            with refusal("would give this rank's shards"):
                ours.model.state_dict()


def first_stage(job):
    """Trains the last layer alone. Returns our trainer, and the stock class's model."""

    def mostly_frozen():
        model = real.llama().requires_grad_(False)
        model.model.layers[-1].requires_grad_(True)
        return model

    pair = causal(job, mostly_frozen, max_steps=2)
    stock, ours = pair.trained_stock(), pair.ours()
    ours.train()
    return ours, stock.model


def assert_second_stage(job, model, stock_model):
    stock, ours = causal(job, lambda: stock_model).trained_stock(), causal(job, lambda: model).ours()
    ours.train()
    causal(job).assert_same(ours, stock)


@on_ranks(2, ALL)
def test_a_second_trainer_trains_what_the_first_had_frozen(job):
    first, stock_model = first_stage(job)
    model = first.model.requires_grad_(True)
    if job.engine == "zero3":
        with refusal("was frozen when this model was first trained", "save_model(folder)"):
            causal(job, lambda: model).ours().train()
        first.save_model(job.folder / "first")
        model = transformers.AutoModelForCausalLM.from_pretrained(job.folder / "first")
    assert_second_stage(job, model, stock_model.requires_grad_(True))


@on_ranks(2, ["ddp", "fsdp"], ["cpu"])
def test_frozen_weights_without_an_fp32_master_cannot_come_to_train(job):
    first = causal(job, real.lora_on_bf16, max_steps=1).ours(bf16=True, use_cpu=True)
    first.train()
    with refusal("no fp32 master", "save_model(folder)"):
        causal(job, lambda: first.model.requires_grad_(True)).ours().train()


@on_ranks(2, ["ddp", "fsdp", "zero3"], ["cpu"])
def test_a_second_trainer_that_needs_a_model_of_its_own(job):
    first, stock_model = first_stage(job)
    first.save_model(job.folder / "first")
    with refusal("ask for precision='bf16'", "save_model(folder)"):
        causal(job, lambda: first.model).ours(bf16=True, use_cpu=True).train()
    with refusal("cannot become a part of a new PeftModel", "save_model(folder)"):
        causal(job, lambda: real.lora_of(first.model)).ours().train()
    models = []
    for base in (transformers.AutoModelForCausalLM.from_pretrained(job.folder / "first"), stock_model):
        torch.manual_seed(0)
        models.append(real.lora_of(base))
    assert_second_stage(job, *models)


@on_ranks(2, ["ddp"], ["cpu"])
def test_arguments_cannot_shard_a_model_that_is_replicated_already(job):
    first, _ = first_stage(job)
    pair = causal(job, lambda: first.model)
    with refusal("ask for engine='fsdp'", "engine='ddp'"):
        pair.make(sw.trainer(transformers.Trainer), arguments(job.folder, job.size, fsdp=True)).train()
