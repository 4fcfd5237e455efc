"""Conformance: accumulation, weighted losses, clipping and loss scaling mean the same on every engine."""

import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader

import shardwright as sw
from harness import ALL, DISTRIBUTED, adamw, batches_for, on_ranks, refusal, sgd, train_alone
from zoo.plain import Net, NeverUsed, OddShapes, samples

TAKE_GRAD_AWAY = ("zero1", "zero2", "zero3", "fairscale2")


@on_ranks(2, ALL, ["cpu", "sim"], make=[Net, OddShapes, NeverUsed])
def test_accumulation_with_clipping(job, make):
    job.assert_trains_as_alone(make, adamw, accumulate=3, max_grad_norm=0.05)


@on_ranks(3, DISTRIBUTED, ["cpu"])
def test_accumulation_with_clipping_on_three_ranks(job):
    job.assert_trains_as_alone(OddShapes, accumulate=2, max_grad_norm=0.05)


@on_ranks(2, ALL)
def test_several_plain_backwards_add_up(job):
    model, opt = job.start(Net)
    for step in range(3):
        for index in range(2):
            (model(**job.batch(model, step, index)) / 2).backward()
        opt.step()
        opt.zero_grad(set_to_none=bool(step % 2))
    job.assert_weights(model, train_alone(Net, job.size, accumulate=2))


@on_ranks(2, ALL, clear=["optimizer first", "model first", "optimizer last"])
def test_a_short_last_window_is_averaged_by_its_length_and_the_scheduler_follows(job, clear):
    data = samples(5 * 2 * job.size)
    model = job.build(Net)
    opt = sgd(model)
    schedule, loaders = torch.optim.lr_scheduler.StepLR(opt, 1, 0.5), [DataLoader(d, 2) for d in (data, data[:4])]
    model, opt, schedule, loader, held_out = job.prepare(model, opt, schedule, *loaders, accumulate=3)
    seen = []
    for _ in range(2):
        for batch in loader:
            if clear.endswith("first"):
                (opt if clear.startswith("optimizer") else model).zero_grad()
            model(**batch).backward()
            with torch.no_grad():
                for other in held_out:  # its last batch closes no window
                    model(**other)
            due = opt.will_step
            opt.step()
            schedule.step()
            if clear.endswith("last"):
                opt.zero_grad()
            seen.append((due, opt.stepped))
    assert seen == [(real, real) for real in [False, False, True, False, True] * 2]
    assert (opt.steps, schedule.last_epoch) == (4, 4)

    alone = job.build_alone(Net)
    alone_opt = sgd(alone)
    schedule = torch.optim.lr_scheduler.StepLR(alone_opt, 1, 0.5)
    for batch in [*DataLoader(data, 3 * 2 * job.size)] * 2:
        alone_opt.zero_grad()
        alone(**batch).backward()
        alone_opt.step()
        schedule.step()
    job.assert_weights(model, alone)


@on_ranks(2, ALL, accumulate=[1, 2], as_tensor=[False, True])
def test_weighted_micro_batches_give_the_large_batchs_gradient(job, accumulate, as_tensor):
    def rows(step, index, rank):
        batch = batches_for(alone, step, job.size, accumulate)[index][rank]
        return {name: value[: 1 + (step + 2 * index + rank) % 4] for name, value in batch.items()}

    model, opt = job.start(Net, accumulate=accumulate)
    alone = job.build_alone(Net)
    alone_opt = sgd(alone)
    for step in range(3):
        for index in range(accumulate):
            batch = rows(step, index, job.rank)
            count = len(batch["x"])
            sw.backward(model(**batch), weight=torch.tensor(count, device=job.device) if as_tensor else count)
            opt.step()
            opt.zero_grad()
        parts = [rows(step, index, rank) for index in range(accumulate) for rank in range(job.size)]
        alone(**{name: torch.cat([part[name] for part in parts]) for name in "xy"}).backward()
        alone_opt.step()
        alone_opt.zero_grad()
    job.assert_weights(model, alone)


@on_ranks(2, ALL, target=["model", "optimizer", "parameters"])
def test_clip_grad_norm_returns_the_global_norm_on_a_windows_last_micro_batch(job, target):
    model, opt = job.start(OddShapes, accumulate=2)
    norms = []
    for index in range(2):
        model(**job.batch(model, 0, index)).backward()
        norms.append(sw.clip_grad_norm_({"model": model, "optimizer": opt}.get(target) or model.parameters(), 0.05))
        opt.step()
    unclipped = train_alone(OddShapes, job.size, steps=1, accumulate=2)
    assert norms[0] is None
    torch.testing.assert_close(norms[1].cpu(), torch.nn.utils.get_total_norm([p.grad for p in unclipped.parameters()]))
    assert opt.grad_norm == norms[1]
    job.assert_weights(model, train_alone(OddShapes, job.size, steps=1, accumulate=2, max_grad_norm=0.05))


@on_ranks(2, ALL)
def test_torchs_own_clipping_is_right_or_refused(job):
    model, opt = job.start(OddShapes)
    model(**job.batch(model)).backward()
    if job.engine in TAKE_GRAD_AWAY:
        with refusal("sw.clip_grad_norm_"):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)
    else:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        opt.step()
        job.assert_weights(model, train_alone(OddShapes, job.size, steps=1, max_grad_norm=0.05))


class Predicts(Net):
    def forward(self, x, y):
        return self.head(self.features(x))


def squared_error(model, batch):
    output = model(**batch)
    return F.mse_loss(output.float(), batch["y"].to(output.device)) / 4


@on_ranks(2, ALL, ["cpu", "sim"])
def test_bf16_keeps_fp32_masters_and_returns_fp32(job):
    model, opt = job.start(lambda: Predicts().half(), precision="bf16")
    assert model(**job.batch(model)).dtype == torch.float32
    job.run(model, opt, loss=squared_error)
    expected = train_alone(lambda: Predicts().half().float(), job.size, autocast=torch.bfloat16, loss=squared_error)
    job.assert_weights(model, expected, 5e-3)


@on_ranks(2, ALL, ["cpu", "sim"])
def test_bf16_true_keeps_nothing_in_fp32(job):
    model, opt = job.start(Net, precision="bf16-true")
    job.run(model, opt)
    job.assert_weights(model, train_alone(Net, job.size).bfloat16(), 3e-2)


@on_ranks(2, ALL)
def test_an_fp16_overflow_on_one_rank_skips_the_step_on_all(job):
    model = job.build(lambda: Net().half())
    opt = sgd(model)
    schedule = torch.optim.lr_scheduler.StepLR(opt, 100)
    model, opt, schedule = job.prepare(model, opt, schedule, precision="fp16", accumulate=2, max_grad_norm=0.1)
    poisoned = True
    while opt.steps < 3:
        for index in range(2):
            loss = model(**job.batch(model, opt.steps, index))
            sw.backward(loss * (torch.inf if poisoned and job.rank == job.size - 1 and index == 0 else 1))
            opt.step()
            schedule.step()
            opt.zero_grad()
        assert not (poisoned and opt.stepped)
        assert schedule.last_epoch == opt.steps
        poisoned = False
    job.assert_weights(
        model, train_alone(lambda: Net().half().float(), job.size, accumulate=2, max_grad_norm=0.1), 1e-3
    )


@on_ranks(2, ALL)
def test_a_plain_backward_under_fp16_is_refused(job):
    model, opt = job.start(Net, precision="fp16")
    with refusal("sw.backward"):
        job.run(model, opt)
    job.assert_weights(model, job.build_alone(Net), 0)


@on_ranks(2, ALL)
def test_an_ema_equals_a_hand_written_average_and_sends_nothing(job):
    model, opt = job.start(OddShapes, accumulate=2)
    ema, alone = sw.EMA(model, 0.7), job.build_alone(OddShapes)
    alone_opt, average = sgd(alone), {key: value.clone() for key, value in alone.state_dict().items()}
    for step in range(3):
        for index in range(2):
            model(**job.batch(model, step, index)).backward()
            opt.step()
            opt.zero_grad()
            with job.counting() as counts:
                ema.update()
            assert not any(counts.values())
        job.run_alone(alone, alone_opt, [step], accumulate=2)
        average |= {key: 0.7 * average[key] + 0.3 * weight for key, weight in alone.named_parameters()}
    averaged = job.build_alone(OddShapes)
    averaged.load_state_dict(average)
    with ema.applied(), torch.no_grad():
        job.assert_weights(model, average)
        torch.testing.assert_close(model(**job.batch(model)).cpu(), averaged(**job.batch(model)))
    job.assert_weights(model, alone)
