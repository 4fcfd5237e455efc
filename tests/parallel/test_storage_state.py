"""Loading, saving and gathering weights that tensor parallelism has split. The script sees the original order."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import shardwright as sw
from harness import adamw, assert_close, on_ranks, refusal, sgd, train_alone
from zoo.fused import Fused
from zoo.real import gpt2, llama, lora_of

SPLIT = {"tensor_parallel": 2}


def on_one_batch(job, model, opt, steps):
    """Every rank reads the same batch, so that the numbers are the same on any mesh."""
    for step in steps:
        output = model(**model.batch(torch.Generator().manual_seed(1000 * step)))
        getattr(output, "loss", output).backward()
        opt.step()
        opt.zero_grad()


def check_resuming(job, make, meshes, optimizer=adamw):
    """Takes one step on each mesh, from the checkpoint of the one before."""
    for step, options in enumerate(meshes):
        model, opt = job.start(make, optimizer, **options)
        if step:
            sw.load(job.folder / f"step-{step}", model, opt)
        on_one_batch(job, model, opt, [step])
        sw.save(job.folder / f"step-{step + 1}", model, opt)
    expected = train_alone(make, 1, optimizer, steps=len(meshes))
    assert_close(sw.world().control.broadcast(sw.state_dict(model)), expected.state_dict())


@on_ranks(2, ["fsdp"], ["cpu"])
def test_a_checkpoint_resumes_with_and_without_the_split(job):
    check_resuming(job, Fused, [SPLIT, {"tensor_parallel": 1}, SPLIT, {"engine": "ddp", "tensor_parallel": 1}])


@pytest.mark.slow
@on_ranks(4, ["fsdp"], ["cpu"], timeout=120)
def test_a_checkpoint_resumes_on_any_other_mesh(job):
    both = {**SPLIT, "context_parallel": 2}
    check_resuming(job, Fused, [SPLIT, {**SPLIT, "shard_size": 1}, both, {"tensor_parallel": 1, "context_parallel": 1}])


@pytest.mark.slow
@on_ranks(2, ["zero3"], ["cpu"], timeout=120)
def test_columns_of_several_sections_resume_on_flat_shards_and_back(job):
    split = {"engine": "fsdp", "zero_stage": None, **SPLIT}
    check_resuming(job, gpt2, [split, {"tensor_parallel": 1}, split])


def check_whole_weights(job):
    alone, file = job.build_alone(Fused), job.folder / "start.safetensors"
    if job.rank == 0:
        save_file({key: value.clone() for key, value in alone.state_dict().items()}, file)
    sw.world().barrier()
    with torch.device("meta"):
        model = Fused()
    model, opt = job.prepare(model, sgd(model), weights=file, **SPLIT)
    job.assert_weights(model, alone, 0)

    ema = sw.EMA(model, 0.5)
    job.run(model, opt, [0])
    ema.update()
    start = copy.deepcopy(alone.state_dict())
    job.run_alone(alone, alone_opt := sgd(alone), [0])
    with ema.applied():
        sw.export(model, job.folder / "average.safetensors")
    for key, value in load_file(job.folder / "average.safetensors").items():
        torch.testing.assert_close(value, (start[key] + alone.state_dict()[key]) / 2)

    batch = job.batch(model)
    with sw.unsharded(model, "cpu"), torch.no_grad():
        if job.rank == 0:
            torch.testing.assert_close(copy.deepcopy(model)(**batch), alone(**batch))
            torch.testing.assert_close(model(**batch), alone(**batch))
            model.blocks[1].attention.qkv.weight[4:9] = 0.1
    alone.blocks[1].attention.qkv.weight.data[4:9] = 0.1
    job.run(model, opt, [1])
    job.assert_weights(model, job.run_alone(alone, alone_opt, [1]))

    # torch's own ways to store shards
    dcp.save(model.state_dict(), checkpoint_id=job.folder / "dcp", process_group=sw.world().control.group)
    whole = job.build(Fused).state_dict()
    dcp.load(whole, checkpoint_id=job.folder / "dcp", no_dist=True)
    assert_close(whole, alone.state_dict())
    torch.save(model.state_dict(), pickled := io.BytesIO())
    model.load_state_dict(start)
    job.assert_weights(model, start, 0)
    model.load_state_dict(torch.load(io.BytesIO(pickled.getvalue()), weights_only=False))
    job.assert_weights(model, alone)


@on_ranks(2, ["fsdp"], ["cpu"])
def test_weights_go_in_and_come_out_whole(job):
    check_whole_weights(job)


@pytest.mark.slow
@on_ranks(4, ["fsdp"])
def test_weights_go_in_and_come_out_whole_from_shards_of_parts(job):
    check_whole_weights(job)


@on_ranks(2, ["fsdp"])
def test_a_rank_holds_only_its_own_part_and_the_plan_says_so(job):
    model = job.build_alone(Fused)
    plan = sw.explain(model, sgd(model), **job.options, **SPLIT)
    model = job.prepare(model, **SPLIT)
    held = sum(param.to_local().nbytes for param in model.parameters())
    assert plan.memory.weights == plan.memory.gradients == held < 0.7 * sum(p.nbytes for p in model.parameters())


@pytest.mark.slow
@on_ranks(2, ["fsdp"], ["cpu"], timeout=120)
def test_adapters_on_split_layers_are_saved_and_merged_and_later_ones_refused(job):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")

    def make():
        return lora_of(llama(vocab_size=52))

    model, _ = job.assert_trains_as_alone(make, **SPLIT)
    alone, batch = train_alone(make, 1), job.batch(model)
    model.save_pretrained(job.folder / "adapter")
    assert_close(load_file(job.folder / "adapter/adapter_model.safetensors"), peft.get_peft_model_state_dict(alone))
    with refusal("the adapter 'late'", "tensor_parallel", "before prepare()"):
        model.add_adapter("late", peft.LoraConfig(target_modules=["q_proj"]))

    merged = model.merge_and_unload()
    with torch.no_grad():
        torch.testing.assert_close(merged(**batch).logits, alone(**batch).logits)
    merged.save_pretrained(job.folder / "merged")
    opened = transformers.AutoModelForCausalLM.from_pretrained(job.folder / "merged")
    assert_close(opened.state_dict(), alone.merge_and_unload().state_dict())
