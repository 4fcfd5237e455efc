"""Torch's full state dict, closures and QLoRA, where ranks share a batch."""

import pytest
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict

import shardwright as sw
from harness import assert_close, on_ranks, sgd
from zoo import real, splittable

MESHES = [{"context_parallel": 2}, {"tensor_parallel": 2}]
IDS = torch.arange(3, 19).view(2, 8)


def step_with_closure(model, opt):
    def closure():
        opt.zero_grad()
        loss = model(input_ids=IDS, labels=IDS).loss
        loss.backward()
        return loss

    return opt.step(closure).item()


@pytest.mark.slow
@on_ranks(2, ["fsdp"], ["cpu"], mesh=MESHES)
def test_a_closure_trains_and_torchs_full_state_dict_is_that_of_one_process(job, mesh):
    model, opt = job.start(splittable.phi3, **mesh)  # whose fused projections are split section by section
    alone = job.build_alone(splittable.phi3)
    assert step_with_closure(model, opt) == pytest.approx(step_with_closure(alone, sgd(alone)), 1e-5)
    job.assert_weights(model, alone)
    options = StateDictOptions(full_state_dict=True)
    assert_close(get_model_state_dict(model, options=options), alone.state_dict())
    fresh = job.build_alone(splittable.phi3)
    set_model_state_dict(model, {key: value.clone() for key, value in fresh.state_dict().items()}, options=options)
    job.assert_weights(model, fresh)


@pytest.mark.slow
@on_ranks(2, ["fsdp"], ["cpu"], mesh=MESHES)
def test_qlora_trains_as_in_one_process(job, mesh):
    peft = pytest.importorskip("peft")
    job.build_alone(splittable.tied_llama).save_pretrained(job.folder)  # tensor_parallel splits only its embedding
    sw.world().control.barrier("the test")

    def qlora():
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(real.four_bit_llama(job.folder, quant_type="nf4"), config)

    model, opt = job.start(qlora, **mesh)
    alone = job.build_alone(qlora)
    alone_opt = sgd(alone)
    for _ in range(2):
        assert step_with_closure(model, opt) == pytest.approx(step_with_closure(alone, alone_opt), 1e-5)
    ours, theirs = job.weights(model), alone.state_dict()
    assert_close(*({key: side[key] for key in theirs if "lora_" in key} for side in (ours, theirs)))
