"""Inside `sw.unsharded`, one rank alone may store the model with our own calls."""

from safetensors.torch import load_file

import shardwright as sw
from harness import assert_close, on_ranks, refusal, train_alone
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
