"""A deleted model gives its memory back at the next garbage collection, with its optimizer."""

import gc
import json
import weakref

import torch
from torch.multiprocessing.reductions import StorageWeakRef

import shardwright as sw
from harness import ALL, adamw, on_ranks
from shardwright.engines.boundary import engine_of
from zoo import plain


def use_and_delete(job, make, **options):
    """Trains, evaluates and saves a model. Returns the names of what has outlived one collection."""
    model, opt = job.start(make, adamw, **options)
    job.run(model, opt, range(3))
    with torch.no_grad():
        model.eval()(**job.batch(model))
    sw.save(job.folder / "checkpoint", model, opt)
    job.run(model.train(), opt, [3])

    engine = engine_of(model)
    objects = {"module": sw.unwrap(model), "optimizer": opt} | {info.path: info.tensor for info in engine.params}
    tensors = {f"shard of {info.path}": engine.local_shard(info) for info in engine.params}
    tensors |= {f"state {number}": state["exp_avg"] for number, state in enumerate(opt.state.values())}
    references = {name: weakref.ref(thing) for name, thing in objects.items()}
    storages = {name: StorageWeakRef(tensor.untyped_storage()) for name, tensor in tensors.items()}
    del model, opt, engine, objects, tensors
    gc.collect()
    alive = [name for name, reference in references.items() if reference() is not None]
    return alive + [name for name, storage in storages.items() if not storage.expired()]


@on_ranks(2, ALL, ["cpu", "sim"], make=[plain.Net, plain.Captioner])
def test_a_deleted_model_is_freed_with_its_optimizer(job, make):
    assert use_and_delete(job, make) == []


@on_ranks(2, ["ddp", "zero2", "fairscale2"], ["cpu"])
def test_so_it_is_with_find_unused(job):
    assert use_and_delete(job, plain.Net, find_unused=True) == []


@on_ranks(2, ["zero3"], ["cpu"])
def test_so_it_is_where_deepspeed_gathers_a_module_with_its_children(job):
    config = job.folder / f"deepspeed-{job.rank}.json"
    config.write_text(json.dumps({"zero_optimization": {"stage": 3, "leaf_module": {"classes": ["Block"]}}}))
    assert use_and_delete(job, plain.Net, config=config) == []


@on_ranks(2, ALL, ["sim"])
def test_the_devices_memory_comes_back(job):
    if job.device_type != "sim":  # a real device's libraries keep workspaces from their first use
        use_and_delete(job, plain.Wide)
    job.prepare(torch.nn.Identity())  # chooses the device
    gc.collect()
    before = torch.accelerator.memory_allocated()
    use_and_delete(job, plain.Wide)
    assert torch.accelerator.memory_allocated() <= before
