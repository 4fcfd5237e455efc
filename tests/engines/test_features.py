"""Hybrid sharding, offload, activation checkpointing, compilation, synchronized batch norm and compression."""

from functools import partial
from pathlib import Path

import pytest
import torch

import shardwright as sw
from harness import ALL, DISTRIBUTED, adamw, batches_for, on_ranks, sgd, train_alone
from zoo import plain, real


@on_ranks(4, ["fsdp"], ["cpu", "sim"])
def test_hybrid_sharding_trains_and_resumes(job):
    settings = {"shard_size": 2, "max_grad_norm": 0.05}
    model, opt = job.start(plain.OddShapes, adamw, **settings)
    assert model.stem.weight.to_local().shape == (3, 6)
    job.run(model, opt, [0])
    sw.save(job.folder, model, opt)
    model, opt = job.start(plain.OddShapes, adamw, **settings)
    sw.load(job.folder, model, opt)
    job.run(model, opt, [1, 2])
    job.assert_weights(model, train_alone(plain.OddShapes, 4, adamw, max_grad_norm=0.05))


@on_ranks(
    2, ["fsdp", "zero1", "zero2", "zero3"], ["cpu", "sim"], make=[plain.OddShapes, plain.Captioner], one_rank=True
)
def test_offload_keeps_the_state_on_the_host(job, make):
    for offload in ("optimizer", *["all"] * job.shards_weights):
        _, opt = job.assert_trains_as_alone(make, adamw, offload=offload, accumulate=2, max_grad_norm=0.05)
        assert {state["exp_avg"].device.type for p, state in opt.state.items() if p.dim()} == {"cpu"}


@on_ranks(2, ALL, make=[plain.Net, plain.ConvNet, real.llama, real.lora])
def test_activation_checkpointing_runs_blocks_twice_and_changes_no_number(job, make):
    model, opt = job.assert_trains_as_alone(make, activation_checkpointing=True)
    blocks, calls = sw.explain(make()).to_dict()["blocks"], []
    next(sw.unwrap(model).get_submodule(blocks[-1]).children()).register_forward_pre_hook(lambda *_: calls.append(1))
    job.run(model, opt, [3])
    assert len(calls) == 2


@pytest.mark.sampled(1)
@on_ranks(2, ["single", "ddp", "fsdp", "zero3"], ["cpu"], timeout=400)
def test_compiled_blocks_keep_their_keys(job):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    job.assert_trains_as_alone(plain.Net, compile=True)
    assert torch._dynamo.utils.counters["frames"]["ok"]


@on_ranks(2, ["zero3"], ["cpu"], timeout=200, compiled=["blocks", "model"])
def test_the_compiler_is_not_given_deepspeeds_hooks(job, compiled):
    """Each submodule of a compiled block has them. They run without gradients, and change with every call."""

    def make():
        model = plain.Net()
        if compiled == "blocks":
            for block in model.blocks:
                block.compile(backend="eager")
        return model

    torch._dynamo.reset()
    model, opt = job.start(make)
    job.run(torch.compile(model, backend="eager") if compiled == "model" else model, opt)
    given = {Path(code().co_filename) for code in torch._dynamo.convert_frame.input_codes.seen if code()}
    assert Path(plain.__file__) in given
    assert not [file for file in given if "deepspeed" in file.parts and "shardwright" not in file.parts]
    job.assert_weights(model, train_alone(plain.Net, job.size))


@on_ranks(2, DISTRIBUTED, ["cpu", "sim"])
def test_synchronized_batch_norm_sees_the_global_batch(job):
    (model, opt), alone = job.start(plain.ConvNet, sync_batchnorm=True), job.build_alone(plain.ConvNet)
    job.run(model, opt)
    alone_opt = sgd(alone)
    for step in range(3):
        (batches,) = batches_for(alone, step, job.size)
        alone_opt.zero_grad()
        alone(**{name: torch.cat([batch[name] for batch in batches]) for name in "xy"}).backward()
        alone_opt.step()
    torch.testing.assert_close(job.weights(model), dict(alone.state_dict()))


@on_ranks(2, ["ddp", "fairscale1"], ["cpu"], hook=["fp16", "bf16", "powersgd"])
def test_compressed_gradients_stay_close_and_equal_on_all_ranks(job, hook):
    model, opt = job.start(plain.Wide, lambda model: sgd(model, 0.001), comm_hook=hook)
    job.run(model, opt, range(12))
    expected = train_alone(plain.Wide, 2, lambda model: sgd(model, 0.001), steps=12)
    job.assert_weights(model, expected, 1e-3)
    assert not torch.allclose(job.weights(model)["stem.weight"], expected.stem.weight, atol=1e-8, rtol=0)


@pytest.mark.sampled(1)
@on_ranks(2, ["fsdp", "ddp", "zero3"], ["cpu"], timeout=200, make=[real.llama, plain.Net])
def test_recomputed_blocks_are_compiled_too(job, make):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
        job.assert_trains_as_alone(make, compile=True, activation_checkpointing=True)
    assert job.engine == "zero3" or torch._dynamo.utils.counters["stats"]["unique_graphs"]


@on_ranks(2, ["zero3"], ["cpu"])
def test_a_model_with_a_list_of_parameters_can_be_printed(job):
    model = job.build(plain.Net)
    model.extra = torch.nn.ParameterList([torch.ones(3, 2)])
    assert "size 3x2" in repr(job.prepare(model))
