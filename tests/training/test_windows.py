"""Accumulation windows under the habits of real loops: dropped batches, split batches, prefetching, schedulers."""

import collections
import concurrent.futures
import itertools
import warnings

import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader

import shardwright as sw
from harness import ALL, batches_for, on_ranks, refusal, sgd, train_alone
from zoo.plain import Net, NeverUsed, samples

FEW = ("single", "ddp", "fsdp", "zero2")


@on_ranks(2, ALL, clear=["optimizer", "model", "in place"])
def test_zero_grad_after_a_backward_discards_the_window(job, clear):
    model, opt = job.start(NeverUsed, accumulate=3)
    for step in range(3):
        for _ in range(step):  # the NaN comes first, second and last in its window
            model(**job.batch(model, 9)).backward()
            opt.step()
            opt.zero_grad()
        (model(**job.batch(model, 9)) * torch.nan).backward()
        (model if clear == "model" else opt).zero_grad(set_to_none=clear != "in place")
        job.run(model, opt, [step], accumulate=3)
    assert opt.steps == 3
    job.assert_weights(model, train_alone(NeverUsed, job.size, accumulate=3))


@on_ranks(2, FEW, ["cpu"], frozen=[False, True])
def test_a_critic_in_a_window_must_be_kept_from_the_generators_backward(job, frozen):
    def play(maker, critic, maker_opt, critic_opt, batch):
        critic_opt.zero_grad()
        critic(maker.encode(batch["x"]).detach(), batch["y"]).backward()
        critic_opt.step()
        maker_opt.zero_grad()
        critic.requires_grad_(not frozen)
        critic(maker.encode(batch["x"]), -batch["y"]).backward()
        critic.requires_grad_(True)
        maker_opt.step()

    (maker, maker_opt), (critic, critic_opt) = job.start(Net, accumulate=2), job.start(Net, accumulate=2)
    play(maker, critic, maker_opt, critic_opt, job.batch(maker, 0, 0))
    if not frozen:
        with refusal("another optimizer's backward", "requires_grad_(False)"):
            play(maker, critic, maker_opt, critic_opt, job.batch(maker, 0, 1))
        return
    play(maker, critic, maker_opt, critic_opt, job.batch(maker, 0, 1))
    alone = job.build_alone(Net)

    def critics_loss(model, batch):
        return model(alone.encode(batch["x"]).detach(), batch["y"])

    job.assert_weights(critic, train_alone(Net, job.size, steps=1, accumulate=2, loss=critics_loss))


@on_ranks(2, ALL, as_tensor=[False, True])
def test_a_micro_batch_of_weight_0_adds_nothing_even_if_its_mean_is_nan(job, as_tensor):
    def counts(index, rank):
        return 0 if (index + rank) % 2 == 0 else 4

    (model, opt), alone = job.start(Net, accumulate=2), job.build_alone(Net)
    for index in range(2):
        count = counts(index, job.rank)
        kept = torch.tensor(float(count), device=job.device)
        sw.backward(model(**job.batch(model, 0, index)) * kept / kept, weight=kept if as_tensor else count)
        opt.step()
    rows = batches_for(alone, 0, job.size, 2)
    losses = [alone(**batch) for i, row in enumerate(rows) for rank, batch in enumerate(row) if counts(i, rank)]
    torch.stack(losses).mean().backward()
    sgd(alone).step()
    job.assert_weights(model, alone)


def ahead(depth):
    def fetch(loader):
        queue = collections.deque()
        for batch in loader:
            queue.append(batch)
            if len(queue) > depth:
                yield queue.popleft()
        yield from queue

    return fetch


def in_a_thread(loader):
    batches = iter(loader)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for future in [pool.submit(next, batches, None) for _ in range(len(loader) + 1)]:
            if (batch := future.result()) is not None:
                yield batch


def halves(loader):
    for batch in loader:
        for x, y in zip(batch["x"].chunk(2), batch["y"].chunk(2), strict=True):
            yield {"x": x, "y": y}


def rows_of(count):
    def split(loader):
        for batch in loader:
            for x, y in zip(batch["x"].split(count), batch["y"].split(count), strict=True):
                yield {"x": x, "y": y}

    return split


def a_window_at_a_time(loader):
    batches = iter(loader)
    while window := list(itertools.islice(batches, 3)):
        yield from window


def copied(wrap):
    """So that the model is given nothing that the loader made."""
    return lambda loader: ({name: value + 0 for name, value in batch.items()} for batch in wrap(loader))


def without(number):
    return lambda loader: (batch for index, batch in enumerate(loader) if index != number)


HABITS = {  # each with the batches in an epoch, and the micro-batches that it makes of them
    "split": (halves, 4, 8),
    "split copies": (copied(halves), 4, 8),
    "one batch, split": (halves, 1, 2),
    "split, with a short last batch": (rows_of(1), 3.5, 7),
    "split copies, with a short last batch": (copied(rows_of(1)), 3.5, 7),
    "a window at a time": (a_window_at_a_time, 5, 5),
    "copies, a window at a time": (copied(a_window_at_a_time), 8, 8),
    "one ahead": (ahead(1), 5, 5),
    "copies, two ahead": (copied(ahead(2)), 5, 5),
    "split, one ahead": (lambda loader: halves(ahead(1)(loader)), 4, 8),
    "a thread": (in_a_thread, 5, 5),
    "the first skipped": (without(0), 5, 4),
    "copies, one skipped": (copied(without(2)), 5, 4),
}


@on_ranks(2, ["single", "ddp"], ["cpu"], habit=list(HABITS))
def test_a_window_closes_on_the_last_micro_batch_of_the_epoch_and_no_sooner(job, habit):
    wrap, batches, count = HABITS[habit]
    model, alone = job.build(Net), job.build_alone(Net)
    alone_opt, loader = sgd(alone), DataLoader(samples(int(2 * batches) * job.size), 2)
    model, opt, loader = job.prepare(model, sgd(model), loader, accumulate=3)
    for _ in range(2):
        seen, real = [], []
        for batch in wrap(loader):
            model(**batch).backward()
            opt.step()
            opt.zero_grad()
            seen.append(sw.gather(batch))
            real.append(opt.stepped)
        assert real == [number % 3 == 0 or number == count for number in range(1, count + 1)]
        for start in range(0, count, 3):
            alone_opt.zero_grad()
            torch.stack([alone(**batch) for batch in seen[start : start + 3]]).mean().backward()
            alone_opt.step()
    job.assert_weights(model, alone)


@on_ranks(1, ["single"], ["cpu"])
def test_a_window_that_turns_out_to_have_closed_early_stops_the_loop(job):
    model = job.build(Net)
    model, opt, loader = job.prepare(model, sgd(model), DataLoader(samples(4), 2), accumulate=4)
    with refusal("closed too early", "same number of micro-batches"):
        for number, batch in enumerate(loader):
            for _ in range(1 + number):
                model(batch["x"] + 0, batch["y"] + 0).backward()
                opt.step()


@on_ranks(2, ["single", "ddp"], ["cpu"], batches=[2, 3, 5], prepared=[False, True])
def test_a_per_epoch_scheduler_never_loses_its_step(job, batches, prepared):
    model = job.build(Net)
    opt, loader = sgd(model), DataLoader(samples(batches * job.size), 1 if prepared else job.size)
    model, opt, by_epoch, by_batch = job.prepare(model, opt, StepLR(opt, 9), StepLR(opt, 9), accumulate=4)
    loader = job.prepare(loader) if prepared else loader
    for epoch in range(1, 4):
        for batch in loader:
            model(**batch).backward()
            opt.step()
            by_batch.step()
            opt.zero_grad()
        by_epoch.step()
        assert (by_epoch.last_epoch, by_batch.last_epoch) == (epoch, opt.steps)


@on_ranks(2, ["ddp", "fsdp"], ["cpu"], how=["position", "keyword", "Accelerator"], fresh=True)
def test_a_plateau_scheduler_gets_the_mean_of_the_ranks_metrics(job, how):
    model = job.build(Net)
    opt = sgd(model)
    objects = model, opt, ReduceLROnPlateau(opt, patience=0, factor=0.5)
    accelerator = sw.Accelerator(step_scheduler_with_optimizer=False, **job.options) if how == "Accelerator" else job
    model, opt, schedule = accelerator.prepare(*objects)
    rates = []
    for metrics in ([4.0, 4.0], [1.0, 5.0], [0.0, 7.0]):  # rank 0's improves every time, and the mean only once
        metric = torch.tensor(metrics[job.rank])
        schedule.step(metrics=metric) if how == "keyword" else schedule.step(metric)
        rates.append(opt.param_groups[0]["lr"])
    assert rates == [0.1, 0.1, 0.05]


def clamp_data(model):
    for weight in model.parameters():
        weight.grad.data.clamp_(-0.01, 0.01)


EDITS = {
    "clip": lambda model: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01),
    "through data": clamp_data,
    "clear": lambda model: model.head.zero_grad(),
}


@on_ranks(2, ["single", "ddp", "fsdp"], edit=list(EDITS), when=["always", "when due"])
def test_editing_gradients_inside_a_window_gets_one_warning(job, edit, when):
    model, opt = job.start(Net, accumulate=3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for index in range(6):
            model(**job.batch(model, index)).backward()
            if when == "always" or opt.will_step:
                EDITS[edit](model)
            opt.step()
            opt.zero_grad()
    assert sum("inside an accumulation window" in str(each.message) for each in caught) == (when == "always")


@on_ranks(2, ["single", "ddp"], ["cpu"])
def test_gradients_that_are_assigned_by_hand_are_averaged_in_every_window(job):
    def by_hand(loss):
        weights = list(model.parameters())
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            weight.grad = gradient if weight.grad is None else weight.grad + gradient

    model, opt = job.start(Net, accumulate=2)
    job.run(model, opt, accumulate=2, backward=by_hand)
    job.assert_weights(model, train_alone(Net, job.size, accumulate=2))


@pytest.mark.parametrize("change", ["double", "resize"])
def test_one_process_goes_on_accumulating_after_a_cast_or_a_resize(change):
    def train(prepared):
        torch.manual_seed(0)
        model = torch.nn.Linear(3, 2, bias=False)
        opt = torch.optim.SGD(model.parameters(), 0.1)
        model, opt = sw.prepare(model, opt, accumulate=2, device="cpu") if prepared else (model, opt)
        if change == "double":
            model.double()
        else:
            model.weight.data = torch.ones(4, 3)
        for index in range(6):
            (model(torch.full((1, 3), index, dtype=model.weight.dtype)).sin().sum() / (1 if prepared else 2)).backward()
            if prepared or index % 2:
                opt.step()
                opt.zero_grad()
        return sw.state_dict(model)

    torch.testing.assert_close(train(True), train(False))


@on_ranks(2, FEW, ["cpu"], second=["the same weights", "other weights"])
def test_an_optimizer_that_was_put_aside_has_no_say_in_the_next_ones_windows(job, second):
    def story(model, prepare, run):
        first = prepare(torch.optim.SGD((model if second == "the same weights" else model.head).parameters(), 0.1))
        run(model, first, [0])
        model.zero_grad()
        model.head.requires_grad_(second == "the same weights")
        run(model, prepare(sgd(model)), [1, 2])
        return model, first

    def clipped(loss):
        loss.backward()
        sw.clip_grad_norm_(model, 0.05)

    model = job.prepare(job.build(Net), accumulate=2)
    model, _first = story(model, job.prepare, lambda *args: job.run(*args, accumulate=2, backward=clipped))
    alone = job.build_alone(Net)
    story(alone, lambda opt: opt, lambda *args: job.run_alone(*args, accumulate=2, max_grad_norm=0.05))
    job.assert_weights(model, alone)


@on_ranks(1, ["single"], ["cpu"], habit=["an attack by backward", "an unprepared scheduler", "neither"])
def test_a_habit_that_defeats_accumulation_gets_one_warning(job, habit):
    model, opt = job.start(Net, accumulate=2)
    schedule = StepLR(opt, 1, 0.9)
    if habit != "an unprepared scheduler":
        job.prepare(schedule)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(12):
            batch = job.batch(model, step)
            if habit == "an attack by backward":
                model(**batch).backward()
                opt.zero_grad()
            else:
                torch.autograd.grad(model(batch["x"].requires_grad_(), batch["y"]), batch["x"])
            model(**batch).backward()
            opt.step()
            schedule.step()
    said = [str(each.message) for each in caught if "shardwright" in str(each.message)]
    phrase = {"an attack by backward": "torch.autograd.grad()", "an unprepared scheduler": "Pass it to prepare()"}
    assert [phrase[habit] in text for text in said] == [True] if habit in phrase else (said, opt.steps) == ([], 6)


@on_ranks(2, ["single", "ddp"], ["cpu"], clear=["optimizer", "model"])
def test_an_optimizer_that_never_steps_has_no_say_in_clipping(job, clear):
    model, _unused = job.start(Net, accumulate=2)
    opt = job.prepare(sgd(model))
    for step, index in itertools.product(range(3), range(2)):
        model(**job.batch(model, step, index)).backward()
        sw.clip_grad_norm_(model, 0.05)
        opt.step()
        (model if clear == "model" else opt).zero_grad()
    job.assert_weights(model, train_alone(Net, job.size, accumulate=2, max_grad_norm=0.05))
