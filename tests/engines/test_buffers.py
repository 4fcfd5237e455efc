"""Buffers follow rank 0's, however and whenever they change, and recomputation changes none."""

import copy
import pickle
from unittest import mock

import torch
from torch import nn
from torch.nn import functional as F

import shardwright as sw
from harness import ALL, assert_close, batches_for, on_ranks, sgd, train_alone
from shardwright.engines import buffers
from zoo.plain import WIDTH, Block, Net


def in_place(model, x):
    model.centre.lerp_(x.mean(0), 0.5)


def through_data(model, x):
    model.centre.data.lerp_(x.mean(0), 0.5)


def data_assigned(model, x):
    model.centre.data = x.mean(0)


def assigned(model, x):
    model.centre = x.mean(0)


def grown(model, x):
    model.centre = torch.cat([model.centre, x[0]])


def filled(model, x):
    model.unset = x.mean(0)


def registered(model, x):
    model.head.register_buffer("late", x.mean(0))


class Tracks(Net):
    """Its buffers stay out of the loss, so that rank 0's are those of one process on rank 0's batches."""

    def __init__(self, update=None, start=0):
        super().__init__()
        self.register_buffer("centre", torch.zeros(WIDTH))
        self.register_buffer("unset", None)
        self.update, self.start, self.calls = update, start, 0

    def features(self, x):
        if self.update and self.calls >= self.start:
            self.update(self, x)
        self.calls += 1
        return super().features(x)


def buffers_of(model):
    return {name: value.tolist() for name, value in model.named_buffers()}


UPDATES = [in_place, through_data, data_assigned, assigned, grown, filled, registered]


@on_ranks(2, ["ddp", "fsdp"], ["cpu", "sim"], update=UPDATES, start=[0, 4])
def test_after_every_step_all_ranks_have_rank_0s(job, update, start):
    (model, opt), main = job.start(lambda: Tracks(update, start)), Tracks(update, start)
    for step in range(7):
        job.run(model, opt, [step])
        main(**main.batch(torch.Generator().manual_seed(1000 * step)))
        assert buffers_of(model) == buffers_of(main), step


@on_ranks(2, ["ddp"], ["cpu"])
def test_so_they_have_when_a_kernel_makes_the_change(job):
    model, opt = job.start(Tracks)
    job.run(model, opt, range(2))
    F.batch_norm(torch.full((2, WIDTH), 10.0 + job.rank), model.centre, torch.ones(WIDTH), training=True)
    job.run(model, opt, range(1))
    assert model.centre.tolist() == [1.0] * WIDTH


@on_ranks(2, ["ddp"], ["cpu"], fresh=True)
def test_a_first_change_on_one_rank_alone_is_taken_up_at_the_next_audited_step(job):
    model, opt = job.start(Tracks, timeout=4)
    job.run(model, opt, range(2))
    if job.rank == 0:
        model.centre.add_(1)
    job.run(model, opt, range(2))
    assert model.centre.tolist() == [1.0] * WIDTH


@on_ranks(2, ["ddp"], ["cpu", "sim"])
def test_a_constant_buffer_copies_pickles_and_prints_as_a_plain_tensor(job):
    model, _ = job.start(Tracks)
    for twin in (copy.deepcopy(model).centre, pickle.loads(pickle.dumps(model.centre)), model.centre + 0):
        assert type(twin) is torch.Tensor and repr(twin) == repr(model.centre)
        assert twin.data_ptr() != model.centre.data_ptr()


class Shifted(Tracks):
    def features(self, x):
        return super().features(x + self.centre)


@on_ranks(2, ["ddp"], ["cpu"], timeout=300)
def test_a_constant_buffer_can_be_compiled_into_one_graph(job):
    model, opt = job.start(Shifted)
    model.features = torch.compile(Shifted.features.__get__(model.module), backend="aot_eager", fullgraph=True)
    job.run(model, opt)
    job.assert_weights(model, train_alone(Shifted, job.size))


@on_ranks(2, ["ddp"], ["cpu"])
def test_one_that_is_only_read_is_neither_sent_nor_compared(job):
    model, opt = job.start(Shifted)
    job.run(model, opt, range(4))
    with mock.patch("torch.distributed.broadcast") as sent, mock.patch.object(buffers, "fingerprint") as compared:
        job.run(model, opt, range(3))
    assert (sent.call_count, compared.call_count) == (0, 0)


class Annealed(Block):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.spectral_norm(self.up)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x / self.calls)


class Stateful(Net):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Annealed() for _ in range(2))


@on_ranks(2, ALL, ["cpu", "sim"])
def test_recomputation_changes_no_state(job):
    (plain, plain_opt), (model, opt) = job.start(Stateful), job.start(Stateful, activation_checkpointing=True)
    job.run(plain, plain_opt), job.run(model, opt)
    assert model.blocks[0].calls == 3
    job.assert_weights(model, train_alone(Stateful, 1, sgd) if job.size == 1 else job.weights(plain), 1e-6)
    assert sw.gather([buffers_of(model)]) == [buffers_of(plain)] * job.size


class Normalized(Block):
    def __init__(self):
        super().__init__()
        self.statistics = nn.BatchNorm1d(WIDTH)

    def forward(self, x):
        return super().forward(self.statistics(x))


class WithBatchNorm(Net):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Normalized() for _ in range(2))


@on_ranks(2, ALL, ["cpu", "sim"])
def test_recomputed_batch_norm_counts_rank_0s_batches_once(job):
    (model, opt), alone = job.start(WithBatchNorm, activation_checkpointing=True), job.build_alone(WithBatchNorm)
    job.run(model, opt, range(1))
    alone(**batches_for(alone, 0, job.size)[0][0])
    assert_close(dict(model.named_buffers()), dict(alone.named_buffers()))
