"""What scripts written for accelerate do beside their loop."""

import gc
import time
import warnings

import pytest
import torch
from accelerate import utils

import shardwright as sw
from harness import DISTRIBUTED, adamw, on_ranks, sgd
from harness.oracle import assert_close
from zoo.plain import Net, Wide


@on_ranks(2, ["fsdp", "ddp", "zero2"], ["cpu", "sim"], fresh=True, foreach=[False, True], made=["before", "after"])
def test_diffusers_ema_averages_and_swaps_as_in_one_process(job, foreach, made):
    EMAModel = pytest.importorskip("diffusers.training_utils").EMAModel
    alone = job.build_alone(Net)
    alone_opt, alone_ema = sgd(alone), EMAModel(alone.parameters(), foreach=foreach)
    accelerator, model = sw.Accelerator(**job.options), job.build_alone(Net)
    ema = EMAModel(model.parameters(), foreach=foreach)
    model, opt = accelerator.prepare(model, sgd(model))
    if made == "after":
        ema = EMAModel(model.parameters(), foreach=foreach)
    ema.to(accelerator.device)
    accelerator.register_for_checkpointing(ema)
    for step in range(4):
        job.run(model, opt, [step], backward=accelerator.backward)
        ema.step(model.parameters())
        job.run_alone(alone, alone_opt, [step])
        alone_ema.step(alone.parameters())
        if step == 2:
            accelerator.save_state(job.folder)
            ema.step(model.parameters())
            kinds = list(map(type, ema.shadow_params))
            accelerator.load_state(job.folder)
            ema.to(accelerator.device)
            assert list(map(type, ema.shadow_params)) == kinds  # what was sharded stays so
    ema.store(model.parameters())
    ema.copy_to(model.parameters())
    job.assert_weights(model, dict(zip(dict(alone.named_parameters()), alone_ema.shadow_params, strict=True)))
    ema.restore(model.parameters())
    job.assert_weights(model, alone)


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory.")


@on_ranks(2, DISTRIBUTED, fresh=True, where=["forward", "backward"])
def test_each_try_of_find_executable_batch_size_starts_with_all_memory_free(job, where):
    accelerator, held = sw.Accelerator(**job.options), []
    gc.disable()  # so that only the collections which the script asks for count

    @utils.find_executable_batch_size(starting_batch_size=4)
    def attempt(batch_size):
        accelerator.free_memory()
        held.append(torch.accelerator.memory_allocated())
        model = job.build(Wide)
        first = next(model.children())
        model, opt = accelerator.prepare(model, adamw(model))
        job.run(model, opt, [0], backward=accelerator.backward)
        if (job.rank, batch_size, where) == (1, 4, "forward"):
            time.sleep(1.2)  # so that rank 0's monitor sees it wait
        accelerator.wait_for_everyone()
        if batch_size > 1 and where == "forward":
            first.register_forward_hook(run_out_of_memory)
        elif batch_size > 1:
            first.register_forward_hook(lambda _, __, output: output.register_hook(run_out_of_memory) and None)
        job.run(model, opt, [1], backward=accelerator.backward)
        return job.weights(model)

    alone = job.build_alone(Wide)
    assert_close(attempt(), job.run_alone(alone, adamw(alone), [0, 1]).state_dict())
    first_clean = 0 if job.device_type == "sim" else 1  # a real device's libraries keep workspaces from their first use
    assert held[1:] == [held[first_clean]] * 3, held


# fairscale gives the ranks unequal shares, so they would not run out together.
@on_ranks(2, ["ddp", "fsdp", "zero1", "zero2", "zero3"], env={"SIMGPU_MEMORY_MB": 16}, built=["inside", "outside"])
def test_find_executable_batch_size_finds_the_largest_that_fits(job, built):
    utils.memory.should_reduce_batch_size = lambda error: isinstance(error, torch.OutOfMemoryError)  # it reads the text
    accelerator = sw.Accelerator(**job.options)
    kept = job.build(Wide) if built == "outside" else None

    def train(batch_size):
        accelerator.free_memory()
        model = kept or job.build(Wide)
        model, opt = accelerator.prepare(model, adamw(model))
        for _ in range(2):
            x = torch.ones(256 * batch_size, Wide.width, device=job.device)
            accelerator.backward(model(x=x, y=x[:, :1]))
            opt.step()
            opt.zero_grad()
        return batch_size

    fits = 0  # going up, no try comes after a failed one
    with pytest.raises(torch.OutOfMemoryError):
        while True:
            fits = train(fits + 2)
    sizes = iter(range(fits + 6, 0, -2))
    assert fits > 2 and utils.find_executable_batch_size(train, 2 * fits, lambda: next(sizes))() == fits


@on_ranks(2, ["fsdp"], ["cpu"], fresh=True)
def test_arguments_without_effect_are_reported_once_on_the_main_rank(job):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            accelerator = sw.Accelerator(
                fsdp_plugin=utils.FullyShardedDataParallelPlugin(1, forward_prefetch=True),
                project_config=utils.ProjectConfiguration(save_on_each_node=True),
                dynamo_plugin=utils.TorchDynamoPlugin(fullgraph=True),
                device_placement=False,
                cpu=True,
            )
            model = accelerator.prepare_model(job.build(Net), device_placement=False)
            accelerator.get_state_dict(model, unwrap=False)
            accelerator.save_state(job.folder, safe_serialization=False, save_latest=False)
            accelerator.load_state(job.folder, map_location="cpu", strict=False)
    reports = [str(each.message) for each in caught if "no effect" in str(each.message)]
    names = """
        forward_prefetch save_on_each_node fullgraph unwrap=False safe_serialization=False save_latest map_location
        strict=False
    """.split()
    for name in [*names, "device_placement=False for models", "device_placement=False for a model"]:
        assert sum(name in report for report in reports) == (job.rank == 0), name


@on_ranks(2, ["fsdp"], ["cpu"], fresh=True, version=[1, 2])
def test_defaults_are_not_reported(job, version):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*no effect")
        plugin = utils.FullyShardedDataParallelPlugin(version, auto_wrap_policy="transformer_based_wrap")
        accelerator = sw.Accelerator(fsdp_plugin=plugin, dynamo_plugin=utils.TorchDynamoPlugin(), cpu=True)
        model = accelerator.prepare_model(job.build(Net))
        accelerator.get_state_dict(model)
        accelerator.load_state(accelerator.save_state(job.folder))
    assert accelerator.state.fsdp_plugin is plugin
