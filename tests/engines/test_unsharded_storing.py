"""Inside `sw.unsharded`, one rank alone may store the model with our own calls."""

import time

from safetensors.torch import load_file

import shardwright as sw
from harness import assert_close, on_ranks, refusal, train_alone
from zoo import real
from zoo.plain import Net


@on_ranks(2, ["ddp", "fsdp", "zero3"])
def test_any_rank_exports_alone_and_all_export_rank_0s(job):
    model, opt = job.start(Net)
    job.run(model, opt)
    expected = train_alone(Net, job.size).state_dict()
    with sw.unsharded(model):
        if job.rank == 1:
            assert_close(sw.state_dict(model), expected)
            sw.export(model, job.folder / "alone")
            assert_close(load_file(job.folder / "alone/model.safetensors"), expected)
    with sw.unsharded(model):
        model.head.bias.data.fill_(job.rank)
        sw.export(model, job.folder / "all")
        expected["head.bias"].zero_()
        assert_close(load_file(job.folder / "all/model.safetensors"), expected)


@on_ranks(2, ["fsdp", "zero3"])
def test_checkpoints_and_averages_stay_outside(job):
    model, opt = job.start(Net)
    ema = sw.EMA(model, 1.0)
    job.run(model, opt)
    sw.save(job.folder / "before", model, opt)
    calls = (
        ema.update,
        lambda: sw.save(job.folder / "inside", model, opt),
        lambda: sw.load(job.folder / "before", model, opt),
    )
    with ema.applied(), sw.unsharded(model):
        assert_close(model.state_dict(), job.build_alone(Net).state_dict())
    with sw.unsharded(model):
        for call in calls:
            with refusal("inside sw.unsharded()", "out of the block"):
                call()
    job.assert_weights(model, train_alone(Net, job.size))


@on_ranks(2, ["ddp", "fsdp", "zero3"], ["cpu"])
def test_save_pretrained_writes_once_whether_all_call_it_or_one(job):
    model = job.prepare(job.build(real.llama))
    with sw.unsharded(model):
        model.model.norm.weight.data.fill_(job.rank + 2)
        time.sleep(0.3 * job.rank)  # the last to write would win
        model.save_pretrained(job.folder / "all")
    assert load_file(job.folder / "all/model.safetensors")["model.norm.weight"].eq(2).all()
    with sw.unsharded(model):
        if job.rank == 1:
            model.save_pretrained(job.folder / "alone")
    assert_close(*(load_file(job.folder / name / "model.safetensors") for name in ("alone", "all")), 0)
