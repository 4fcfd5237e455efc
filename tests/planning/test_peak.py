"""The predicted peak of a step is the one that the device records."""

import pytest
import torch

from harness import ALL, DISTRIBUTED, adamw, on_ranks, sgd
from zoo import real, sized

MIXED = {"precision": "bf16"}
CASES = {
    "llama": (sized.llama, {}),
    "weights outweigh": (sized.wide_llama, {"accumulate": 3}),
    "mixed and recomputed": (sized.llama, {**MIXED, "activation_checkpointing": True, "accumulate": 2}),
    "tied and chunked": (sized.tied_gpt2, {"precision": "fp16", "chunked_loss": True}),
    "large embedding": (sized.large_embedding, {**MIXED, "chunked_loss": True, "accumulate": 2}),
    "lora": (sized.lora, {**MIXED, "accumulate": 2}),
    "experts": (sized.mixtral, {}),
    "t5": (sized.t5, {}),
    "vit": (sized.vit, {"precision": "bf16-true", "max_grad_norm": 1.0}),
    "resnet": (sized.resnet, {}),
    "unet": (sized.unet, {**MIXED, "activation_checkpointing": True}),
}


def assert_predicted(job, make, optimizer=adamw, **options):
    model, batch = make(8 if job.device_type == "cuda" else 1)
    predicted, measured = sized.predicted_and_measured(model, batch, optimizer, **job.options, **options)
    assert predicted == pytest.approx(measured, rel=0.1)


@on_ranks(2, ALL, case=list(CASES))
def test_it_is_within_a_tenth(job, case):
    make, options = CASES[case]
    assert_predicted(job, make, **options)


@on_ranks(2, ["fsdp"], reshard=["forward", "backward", "step"], make=[sized.wide_llama, sized.lora])
def test_with_each_way_to_reshard(job, reshard, make):
    assert_predicted(job, make, reshard=reshard, accumulate=2, **MIXED)


@on_ranks(2, ["fsdp", "zero3"], offload=["optimizer", "all"])
def test_with_offload(job, offload):
    assert_predicted(job, sized.wide_llama, offload=offload)


@pytest.mark.slow
@on_ranks(4, DISTRIBUTED)
def test_on_four_ranks(job):
    assert_predicted(job, sized.wide_llama, accumulate=2)


@on_ranks(2, ["ddp"])
def test_with_synchronized_batch_norm_and_compressed_gradients(job):
    assert_predicted(job, sized.resnet, sync_batchnorm=True)
    assert_predicted(job, sized.wide_llama, plain_sgd, comm_hook="bf16")


@on_ranks(2, ["ddp", "fsdp", "fairscale2"])
def test_with_an_optimizer_whose_state_depends_on_shapes(job):
    assert_predicted(job, sized.wide_llama, real.galore)


@on_ranks(2, ALL)
def test_with_gradients_that_accumulate_and_no_optimizer_state_to_hide_them(job):
    assert_predicted(job, sized.wide_llama, plain_sgd, accumulate=3)


def plain_sgd(model):
    return torch.optim.SGD(model.parameters())


def fused(model):
    return torch.optim.AdamW(model.parameters(), fused=True)


def one_by_one(model):
    return torch.optim.AdamW(model.parameters(), foreach=False)


def adafactor(model):
    return torch.optim.Adafactor(model.parameters())


@on_ranks(1, ["single"], optimizer=[sgd, fused, one_by_one, adafactor])
def test_with_the_temporaries_of_other_optimizers(job, optimizer):
    assert_predicted(job, sized.wide_llama, optimizer)
