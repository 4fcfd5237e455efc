"""What else the process holds or runs changes neither a loader's order and epochs nor where a window closes."""

import copy
import itertools
import threading

import torch
from torch.utils.data import DataLoader

import shardwright as sw
from harness import on_ranks


def shuffled(batch_size=2):
    return DataLoader(range(24), batch_size, shuffle=True)


def order(loader):
    return [sw.gather(batch).tolist() for batch in loader]


class Run:
    """A model that is given copies of its batches, so that nothing but the script's calls ties it to a loader."""

    def __init__(self, job, *loaders, **options):
        model = torch.nn.Linear(1, 1)
        objects = model, torch.optim.SGD(model.parameters(), 0.001), *loaders
        self.model, self.opt, *self.loaders = job.prepare(*objects, **options)
        self.real = []

    def step(self, batch=None):
        self.model(torch.ones(1, 1) if batch is None else batch[:, None].float()).mean().backward()
        self.opt.step()
        self.opt.zero_grad()
        self.real.append(self.opt.stepped)

    def epoch(self):
        for batch in self.loaders[0]:
            self.step(batch)


def closing(count, size):
    return [number % size == 0 or number == count for number in range(1, count + 1)]


@on_ranks(2, devices=["cpu"])
def test_each_run_of_a_sweep_gets_the_order_of_one_process(job):
    torch.manual_seed(0)
    expected = [batch.tolist() for batch in shuffled(4)]
    alive = []
    for _ in range(3):
        sw.seed(0)
        loader = job.prepare(shuffled())
        batches = iter(loader)
        assert sw.gather(next(batches)).tolist() == expected[0]
        alive.append(batches)
    assert [order(batches) for batches in alive] == [expected[1:]] * 3
    loaders = [job.prepare(shuffled()) for _ in range(3)]
    assert list(map(order, loaders)) == [expected] * 3


@on_ranks(2, devices=["cpu"], lazily=[False, True])
def test_zipped_loaders_shuffle_differently_and_the_same_in_one_call_as_in_several(job, lazily):
    def zipped(loaders):
        iterables = [(batch for batch in loader) for loader in loaders] if lazily else loaders
        return [[batch.tolist() for batch in batches] for batches in zip(*iterables, strict=True)]

    sw.seed(0)
    together, apart = job.prepare(shuffled(), shuffled(), shuffled()), [job.prepare(shuffled()) for _ in range(3)]
    first = zipped(together)
    assert all(a != b for a, b in itertools.combinations(zip(*first, strict=True), 2))
    assert zipped(apart) == first
    resumed = [job.prepare(shuffled()) for _ in apart]
    for loader, saved in zip(resumed, apart, strict=True):
        loader.load_state_dict(saved.state_dict())
    assert zipped(resumed) == zipped(apart) == zipped(together)


@on_ranks(2, devices=["cpu"], held=[False, True], alone=[False, True])
def test_another_runs_steps_do_not_make_a_peek_an_epoch(job, held, alone):
    loader = job.prepare(shuffled()) if alone else Run(job, shuffled()).loaders[0]
    with_loader = Run(job, shuffled())
    batches = iter(loader)
    next(batches)
    batches = batches if held else None
    for size in (1, 2):
        probe = Run(job, accumulate=size)
        probe.step()
        probe.step()
    with_loader.epoch()
    assert loader.epoch == 0 and not loader.state_dict()["trained"]


@on_ranks(2, devices=["cpu"], grad=[False, True])
def test_a_probe_that_trains_during_an_evaluation_leaves_the_loader_as_it_was(job, grad):
    def story(probing):
        sw.seed(0)
        run = Run(job, shuffled())
        probe = Run(job, shuffled(6)) if grad else Run(job)
        run.epoch()
        with torch.set_grad_enabled(grad):
            for _ in run.loaders[0]:
                with torch.enable_grad():
                    if probing and grad:
                        probe.epoch()
                    elif probing:
                        probe.step()
        return run.loaders[0].epoch, order(run.loaders[0])

    assert story(probing=True) == story(probing=False)


@on_ranks(2, devices=["cpu"])
def test_another_loaders_open_iterator_does_not_hide_a_step(job):
    run, other = Run(job, shuffled()), iter(Run(job, shuffled()).loaders[0])
    for _ in range(3):
        batch = next(iter(run.loaders[0]))
        next(other)
        run.step(batch)
    assert run.loaders[0].epoch == 3


@on_ranks(2, devices=["cpu"])
def test_another_models_evaluation_does_not_keep_a_resumed_epoch_from_being_used_up(job):
    run, other = Run(job, shuffled()), Run(job).model.eval()
    for batch in run.loaders[0]:
        run.step(batch)
        break
    run.loaders[0].load_state_dict(run.loaders[0].state_dict())
    for _ in run.loaders[0]:
        other(torch.ones(1, 1))
    assert run.loaders[0].epoch == 1


@on_ranks(2, devices=["cpu"], between=["here", "in a thread"])
def test_a_batch_of_another_loader_does_not_part_two_that_are_zipped(job, between):
    run, other = Run(job, shuffled(6), shuffled()), job.prepare(shuffled())
    short = iter(run.loaders[0])
    if between == "here":
        next(iter(other))
    else:
        thread = threading.Thread(target=lambda: next(iter(other)))
        thread.start()
        thread.join()
    for batch, _ in zip(short, run.loaders[1], strict=False):
        run.step(batch)
    assert [loader.epoch for loader in run.loaders] == [1, 1]


@on_ranks(2, devices=["cpu"])
def test_a_loader_that_runs_out_later_does_not_end_anothers_epoch(job):
    run = Run(job, shuffled())
    batches, other = iter(run.loaders[0]), iter(job.prepare(shuffled(6)))
    for _ in range(2):
        run.step(next(batches))
    assert len(list(other)) == 2
    del batches
    assert run.loaders[0].epoch == 0


@on_ranks(2, devices=["cpu"], size=[1, 4], probe_first=[False, True])
def test_the_outer_loaders_last_batch_closes_no_window_of_an_inner_probe(job, size, probe_first):
    run, probe = Run(job, shuffled(), accumulate=size), Run(job, accumulate=4)
    for batch in run.loaders[0]:
        for each in [probe] * 3 + [run] if probe_first else [run] + [probe] * 3:
            each.step(batch if each is run else None)
    assert run.real == closing(6, size)
    assert probe.real == [number % 4 == 0 for number in range(1, 19)]


@on_ranks(2, devices=["cpu"])
def test_a_loader_that_is_read_between_micro_batches_moves_no_window(job):
    run, other = Run(job, shuffled(), accumulate=5), iter(job.prepare(shuffled(1)))
    for batch in run.loaders[0]:
        for half in batch.chunk(2):
            next(other)
            run.step(half)
    assert run.real == closing(12, 5)


@on_ranks(2, devices=["cpu"], looped=[False, True])
def test_a_model_that_keeps_a_loaders_pace_trains_on_it_however_the_two_were_prepared(job, looped):
    def epoch(loader, *runs):
        batches = iter(loader)
        for run in runs:
            run.real.clear()
        for batch in batches if looped else (next(batches) for _ in range(len(loader))):
            for run in runs:
                run.step(batch)
        assert all(run.real == closing(6, 4) for run in runs)

    critic, generator = Run(job, shuffled(), accumulate=4), Run(job, accumulate=4)
    loader, second = critic.loaders[0], job.prepare(shuffled())
    epoch(loader, critic, generator)
    epoch(loader, Run(job, accumulate=4))  # the next run of a sweep
    epoch(second, critic)  # a second phase
    assert (loader.epoch, second.epoch) == (2, 1)


@on_ranks(2, ["ddp"], ["cpu"])
def test_a_deep_copy_of_a_loader_counts_its_own_epochs(job):
    run = Run(job, shuffled())
    copied = copy.deepcopy(run.loaders[0])
    run.step(next(iter(copied)))
    assert (copied.epoch, run.loaders[0].epoch) == (1, 0)
