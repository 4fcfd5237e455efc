"""Ranks that have come to differ are stopped, by name, and what they hold is never stored."""

import time

import torch

import shardwright as sw
from harness import on_ranks, refusal, sgd, train_alone
from shardwright.distributed.same_batch import is_due
from zoo.plain import Net, OddShapes

REPLICATED = ("ddp", "zero2", "fairscale2")


def nudge(weight, amount=0.01):
    with torch.no_grad():
        getattr(weight, "to_local", lambda: weight)().add_(amount)


def test_it_is_due_on_powers_of_two_and_then_on_every_1024th_step():
    assert [step for step in range(4100) if is_due(step)] == [*(2**power for power in range(12)), 3072, 4096]


@on_ranks(3, ["ddp"], ["cpu", "sim"], prepared=[False, True])
def test_a_weight_that_one_rank_edits_is_named_at_the_next_audited_step(job, prepared):
    model = job.prepare(job.build(Net))
    opt = job.prepare(sgd(model)) if prepared else sgd(model)
    job.run(model, opt, range(2))
    if job.rank == 2:
        nudge(model.head.bias)
    job.run(model, opt, [2])
    with refusal("step 4", "model.head.bias", "rank 2", "Likely causes", "audit=False"):
        job.run(model, opt, [3])


@on_ranks(2, REPLICATED, ["cpu"], call=["save", "export", "state_dict"])
def test_differing_weights_are_not_stored_over_good_ones(job, call):
    model, opt = job.start(Net)
    calls = {
        "save": lambda: sw.save(job.folder, model, opt),
        "export": lambda: sw.export(model, job.folder),
        "state_dict": lambda: sw.state_dict(model),
    }
    calls[call]()
    before = {file: file.read_bytes() for file in job.folder.rglob("*") if file.is_file()}
    if job.rank == 1:
        nudge(model.stem.weight)
    with refusal(f"{call}()", "model.stem.weight", "rank 1"):
        calls[call]()
    assert before == {file: file.read_bytes() for file in job.folder.rglob("*") if file.is_file()}


@on_ranks(2, ["fsdp"], ["cpu"], part=["a whole weight", "a replica"])
def test_what_fsdp_replicates_is_compared_too(job, part):
    model, _ = job.start(OddShapes, shard_size=1 if part == "a replica" else None)
    path = "stem.weight" if part == "a replica" else "temperature"
    if job.rank == 1:
        nudge(dict(model.named_parameters())[path])
    with refusal(f"model.{path}", "rank 1"):
        sw.state_dict(model)


@on_ranks(2, ["ddp", "fsdp", "zero3"], ["cpu"])
def test_learning_rates_are_compared(job):
    model, opt = job.start(Net)
    job.run(model, opt, [0])
    opt.param_groups[0]["lr"] *= 1 + job.rank
    with refusal("learning rate", "0.1 on rank 0 and 0.2 on rank 1"):
        job.run(model, opt, [1])


@on_ranks(2, ["ddp", "fsdp"], ["cpu"])
def test_step_counts_are_compared(job):
    model, opt = job.start(Net)
    job.run(model, opt, range(4))
    model(**job.batch(model)).backward()
    if job.rank == 0:
        opt.step()
    with refusal("5 steps on rank 0 and 4 steps on rank 1", "sw.mean"):
        sw.save(job.folder, model)


@on_ranks(2, ["ddp"], ["cpu"])
def test_a_difference_by_rounding_passes(job):
    model, opt = job.start(Net)
    if job.rank == 1:
        nudge(model.stem.weight, 5e-8)
    job.run(model, opt)
    found = sw.world().control.broadcast(sw.state_dict(model))
    torch.testing.assert_close(found, dict(train_alone(Net, 2).state_dict()))


@on_ranks(2, ["ddp"], ["cpu"])
def test_with_the_audit_off_ranks_may_differ_and_rank_0_is_saved(job):
    def make():
        return torch.nn.Linear(128, 128)

    model = job.prepare(job.build(make), audit=False)
    nudge(model.weight, job.rank)
    sw.save(job.folder, model)
    sw.load(job.folder, model)
    job.assert_weights(model, job.build_alone(make), 0)


@on_ranks(2, ["ddp"], ["cpu"], fresh=True)
def test_the_main_rank_may_still_take_a_state_dict_alone_and_waits_only_once(job):
    (model, opt), waits = job.start(Net, timeout=4), []
    sleep, time.sleep = time.sleep, lambda seconds: (waits.append(step), sleep(seconds))
    for step in range(3):
        job.run(model, opt, [step])
        if job.rank == 0:
            found = sw.state_dict(model)
            torch.testing.assert_close(found, dict(train_alone(Net, 2, steps=step + 1).state_dict()))
    assert set(waits) <= {0}


@on_ranks(2, ["ddp", "fsdp"], ["cpu"])
def test_a_tensor_beside_the_model_in_an_unprepared_optimizer_is_compared_too(job):
    model, scale = job.prepare(job.build(Net)), torch.nn.Parameter(torch.ones(3))
    opt = torch.optim.SGD([{"params": model.parameters()}, {"params": [scale]}], 0.1)
    with refusal("tensor 0 outside the model, of shape (3,)", "Pass the optimizer to prepare()"):
        job.run(model, opt, loss=lambda model, batch: model(**batch) * scale.sum())
