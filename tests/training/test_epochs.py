"""Which passes over a loader are epochs, and where a checkpoint resumes them."""

import itertools

import pytest
import torch
from torch.utils import data

import shardwright as sw
from harness import assert_close, on_ranks

LOADERS = {
    "shuffled": lambda n: data.DataLoader(range(n), 2, shuffle=True),
    "own generator": lambda n: data.DataLoader(range(n), 2, shuffle=True, generator=torch.Generator().manual_seed(n)),
    "distributed sampler": lambda n: data.DataLoader(range(n), 2, sampler=data.DistributedSampler(range(n))),
}


class Script:
    """Notes each batch that it trains on, and saves its loaders' states wherever a script might."""

    def __init__(self, job, kind="shuffled", lengths=(12,), optimizer="prepared"):
        sw.world(job.device_type)
        sw.seed(0)
        self.model = torch.nn.Linear(1, 1)
        self.opt = torch.optim.SGD(self.model.parameters(), 0.01)
        self.model, _, *self.loaders = job.prepare(
            self.model, self.opt if optimizer == "prepared" else None, *map(LOADERS[kind], lengths)
        )
        self.loader, self.steps, self.log, self.saved = self.loaders[0], optimizer != "none", [], []

    def train(self, *batches):
        self.log.append([batch.tolist() for batch in batches])
        if self.steps:
            self.model(batches[0][:, None].float()).mean().backward()
            self.opt.step()
            self.opt.zero_grad()

    def save(self, epoch):
        self.saved.append((len(self.log), epoch, [loader.state_dict() for loader in self.loaders]))

    def evaluate(self, grad):
        rows = []
        with torch.set_grad_enabled(grad):
            for batch in self.loader:
                self.model.eval()(batch[:, None].float())
                rows += sw.gather(batch, loader=self.loader).tolist()
        self.model.train()
        return sorted(rows)


def assert_resumes_from_every_save(job, program, own_counter=True, **how):
    whole = Script(job, **how)
    program(whole, 0)
    assert [loader.epoch for loader in whole.loaders] == [3] * len(whole.loaders)
    for done, epoch, states in whole.saved:
        resumed = Script(job, **how)
        for loader, state in zip(resumed.loaders, states, strict=True):
            loader.load_state_dict(state)
        program(resumed, epoch if own_counter else resumed.loader.epoch)
        assert resumed.log == whole.log[done:], f"resumed after {done}"
        assert resumed.loader.epoch == 3
    return whole.log


def plain_loop(script, first):
    for epoch in range(first, 3):
        for batch in script.loader:
            script.train(batch)
            script.save(epoch)
        script.log.append("the end of an epoch")
        script.save(epoch + 1)


def through_a_generator(script, first):
    for epoch in range(first, 3):
        for _, batch in enumerate(batch for batch in script.loader):
            script.train(batch)
            script.save(epoch)
        script.save(epoch + 1)


def zipped(script, first):
    for epoch in range(first, 3):
        for batches in zip(*script.loaders, strict=False):
            script.train(*batches)
            script.save(epoch)
        script.save(epoch + 1)


def next_times_len(script, first):
    for epoch in range(first, 3):
        batches = iter(script.loader)
        for _ in range(len(script.loader)):
            script.train(next(batches))
        script.save(epoch + 1)


def sliced(script, first):
    for epoch in range(first, 3):
        for batch in itertools.islice(script.loader, len(script.loader)):
            script.train(batch)
        script.save(epoch + 1)


def listed(script, first):
    for epoch in range(first, 3):
        for batch in list(script.loader):
            script.train(batch)
        script.save(epoch + 1)


def peek_first(script, first):
    next(iter(script.loader))
    plain_loop(script, first)


def held_peek_first(script, first):
    held = iter(script.loader)
    next(held)
    plain_loop(script, first)


def a_pass_a_step(script, first):
    for step in range(first, 3):
        script.train(next(iter(script.loader)))
        script.save(step + 1)


SET_UPS = [("shuffled", "prepared"), ("own generator", "unprepared"), ("distributed sampler", "none")]


@pytest.mark.sampled(1)
@on_ranks(2, devices=["cpu"], set_up=SET_UPS)
def test_however_an_epoch_is_looped_over_it_resumes(job, set_up):
    kind, optimizer = set_up
    logs = [
        assert_resumes_from_every_save(job, program, own_counter, kind=kind, optimizer=optimizer)
        for program, own_counter in [
            (through_a_generator, True),
            (through_a_generator, False),
            (next_times_len, True),
            (sliced, False),
            (listed, True),
        ]
    ]
    for log in logs:
        assert len(log) == 9 and log[:3] != log[3:6] != log[6:]


@on_ranks(2, devices=["cpu"], set_up=SET_UPS)
def test_a_peek_counts_no_epoch_and_loses_no_resumed_position(job, set_up):
    kind, optimizer = set_up
    for program, own_counter in [(peek_first, False), (held_peek_first, True)]:
        assert len(assert_resumes_from_every_save(job, program, own_counter, kind=kind, optimizer=optimizer)) == 12


@pytest.mark.sampled(1)
@on_ranks(
    2,
    devices=["cpu"],
    lengths=[(12, 12), (12, 28), (28, 12)],
)
def test_zipped_loaders_end_their_epochs_together(job, lengths):
    for kind, optimizer in SET_UPS[:2] if lengths[0] != lengths[1] else SET_UPS:
        assert len(assert_resumes_from_every_save(job, zipped, kind=kind, lengths=lengths, optimizer=optimizer)) == 9


@on_ranks(2, devices=["cpu"], kind=["shuffled", "own generator"], optimizer=["prepared", "unprepared", "none"])
def test_each_iter_shuffles_anew_as_in_one_process(job, kind, optimizer):
    script = Script(job, kind, (40,), optimizer)
    generator = torch.Generator().manual_seed(40) if kind == "own generator" else None
    plain = data.DataLoader(range(40), 4, shuffle=True, generator=generator)
    torch.manual_seed(0)
    torch.nn.Linear(1, 1)
    for _ in range(5):
        batch = next(iter(script.loader))
        script.train(batch)
        assert sw.gather(batch, loader=script.loader).tolist() == next(iter(plain)).tolist()
    assert [sw.gather(batch).tolist() for batch in script.loader] == [batch.tolist() for batch in plain]
    if optimizer != "none":
        assert_resumes_from_every_save(job, a_pass_a_step, kind=kind, optimizer=optimizer)


@pytest.mark.sampled(1)
@on_ranks(2, devices=["cpu"], how=[("shuffled", False), ("own generator", True), ("distributed sampler", True)])
def test_evaluating_on_the_training_loader_changes_nothing(job, how):
    kind, grad = how

    def evaluating(script, first):
        for epoch in range(first, 3):
            for batch in script.loader:
                assert script.evaluate(grad) == list(range(11))
                script.train(batch)
                script.save(epoch)
                assert script.evaluate(grad) == list(range(11)) and script.loader.epoch == epoch
            script.log.append("the end of an epoch")
            script.save(epoch + 1)
            assert script.evaluate(grad) == list(range(11)) and script.loader.epoch == epoch + 1

    undisturbed = assert_resumes_from_every_save(job, plain_loop, kind=kind, lengths=(11,))
    assert assert_resumes_from_every_save(job, evaluating, False, kind=kind, lengths=(11,)) == undisturbed


@on_ranks(2, devices=["cpu"], grad=[False, True])
def test_an_evaluation_after_load_keeps_the_position(job, grad):
    whole, resumed = Script(job), Script(job)
    plain_loop(whole, 0)
    resumed.loader.load_state_dict(whole.saved[0][2][0])
    assert len(resumed.evaluate(grad)) == (8 if grad else 12)
    plain_loop(resumed, resumed.loader.epoch)
    assert resumed.log == whole.log[1:]


@on_ranks(2, devices=["cpu"])
def test_the_rest_of_a_resumed_epoch_is_used_up_also_if_it_is_all_skipped(job):
    whole, resumed = Script(job), Script(job)
    plain_loop(whole, 0)
    resumed.loader.load_state_dict(whole.saved[0][2][0])
    assert sum(1 for _ in resumed.loader) == 2
    plain_loop(resumed, resumed.loader.epoch)
    assert resumed.log == whole.log[4:]


@on_ranks(2, devices=["cpu"])
def test_an_evaluation_before_training_is_taken_off_the_count(job):
    script = Script(job, "distributed sampler", optimizer="unprepared")
    script.evaluate(False)
    listed(script, 0)
    assert script.loader.epoch == 3 and script.log[:3] != script.log[3:6]


@on_ranks(2, devices=["cpu"])
def test_with_a_prepared_optimizer_it_is_never_counted(job):
    script = Script(job)
    script.evaluate(False)
    assert script.loader.epoch == 0


@on_ranks(2, devices=["cpu"])
def test_an_evaluation_has_workers_of_its_own_and_gather_returns_to_the_outer_batch(job):
    loader, seen = job.prepare(data.DataLoader(range(7), 2, num_workers=1, persistent_workers=True)), []
    for batch in loader:
        assert [row for inner in loader for row in sw.gather(inner, loader=loader).tolist()] == list(range(7))
        seen += sw.gather(batch, loader=loader).tolist()
    assert seen == list(range(7)) and loader.epoch == 1


@on_ranks(2, devices=["cpu"])
def test_an_epoch_that_the_script_has_set_outlasts_a_peek_and_an_evaluation(job):
    script, plain = Script(job, "distributed sampler"), LOADERS["distributed sampler"](12)
    for epoch in (5, 7):
        script.loader.sampler.set_epoch(epoch)
        plain.sampler.set_epoch(epoch)
        next(iter(script.loader))
        if script.log:
            script.evaluate(True)
        for batch in script.loader:
            script.train(batch)
            script.evaluate(False)
        assert script.log[-3:] == [[batch.tolist()] for batch in plain]


@on_ranks(2, devices=["cpu"])
def test_an_older_state_from_an_epochs_last_batch_resumes_with_the_end_of_that_loop(job):
    whole, resumed = Script(job), Script(job)
    plain_loop(whole, 0)
    state = whole.saved[0][2][0]
    older = {key: state[key] for key in ("random", "own", "seed", "epoch", "begun", "snapshot", "layout")}
    resumed.loader.load_state_dict({**older, "position": 12})
    plain_loop(resumed, resumed.loader.epoch)
    assert resumed.log == whole.log[3:] and resumed.loader.epoch == 3


@on_ranks(2, ["ddp", "fsdp", "zero2"], ["cpu"])
def test_a_run_that_accumulates_and_evaluates_resumes_bit_for_bit(job):
    def run(checkpoint=None):
        sw.seed(0)
        model = torch.nn.Linear(3, 1)
        loader = data.DataLoader(torch.arange(36.0).view(12, 3) / 36, 2, shuffle=True)
        objects = model, opt, loader = job.prepare(
            model, torch.optim.SGD(model.parameters(), 0.1), loader, accumulate=2
        )
        if checkpoint:
            sw.load(job.folder / checkpoint, *objects)
        for _ in range(loader.epoch, 3):
            for batch in loader:
                sw.backward(model(batch).square().mean())
                opt.step()
                opt.zero_grad()
                if opt.stepped and not checkpoint:
                    sw.save(job.folder / str(opt.steps), *objects)
                assert len(list(loader)) == 3
            assert len(list(loader)) == 3
        assert (loader.epoch, opt.steps) == (3, 6)
        return sw.state_dict(model)

    expected = run()
    for checkpoint in "23":
        assert_close(run(checkpoint), expected, 0)
