"""What FSDP's gathered parameters must not cost."""

import gc
import weakref

import torch

from harness import adamw, on_ranks
from shardwright.engines.boundary import engine_of
from zoo import plain


@on_ranks(2, ["fsdp"])
def test_a_gathered_root_is_no_change_to_the_model(job):
    model, _ = job.start(plain.Net)
    contents = engine_of(model).contents
    loss = model(**job.batch(model))
    assert not contents.have_changed()
    model.extra = torch.nn.Identity()
    assert contents.have_changed()
    (loss + model(**job.batch(model))).backward()
    assert not contents.have_changed()


@on_ranks(2, ["fsdp"], ["cpu", "sim"], steps=[0, 2])
def test_a_deleted_model_is_freed_with_its_optimizer(job, steps):
    model, opt = job.start(plain.OddShapes, adamw, precision="bf16", find_unused=True)
    job.run(model, opt, range(steps))
    job.run(model, opt, range(steps), loss=lambda model, batch: model.features(batch["x"]).sum())
    references = [weakref.ref(each) for each in (model, opt, engine_of(model), *model.parameters())]
    if steps:
        model(**job.batch(model))  # leaves the root's unsharded parameters in the model
        references += map(weakref.ref, model.parameters())
    del model, opt
    gc.collect()
    assert [type(reference()) for reference in references if reference() is not None] == []


class ReadsEveryBlock(plain.Net):
    def most_copies_alive(self, x):
        copies, most = [], 0
        for block in [*self.blocks] * 3:
            copies.append(weakref.ref(block.up.weight))
            most = max(most, sum(copy() is not None for copy in copies))
        return most


@on_ranks(2, ["fsdp"])
def test_a_method_that_reads_every_block_does_not_pile_up_copies(job):
    model, _ = job.start(ReadsEveryBlock)
    with torch.no_grad():
        assert model.most_copies_alive(torch.ones(1)) == 1
