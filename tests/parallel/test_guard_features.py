"""Torch's full state dict, closures, QLoRA and a rank that goes its own way, where ranks share a batch."""

import pytest
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict

import shardwright as sw
from harness import assert_close, on_ranks, refusal, sgd
from harness.stalled import until_rank_0_has_raised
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


@pytest.mark.slow
@on_ranks(2, ["fsdp"], ["cpu"], fresh=True, timeout=40, mesh=MESHES)
def test_generating_on_one_rank_in_the_middle_of_training_is_refused(job, mesh):
    model, opt = job.start(splittable.tied_llama, **mesh)  # whose embedding is split, and waits before any block
    for _ in range(5):  # before the sixth call the ranks do not meet to compare their batches
        step_with_closure(model, opt)
    if job.rank == 1:
        return until_rank_0_has_raised(job, lambda: model(input_ids=IDS))
    with refusal("rank 1 did not arrive at generate()", "sw.unsharded"):
        model.generate(IDS, max_new_tokens=2)
    (job.folder / "raised").touch()
