"""Canaries for what we rely on in DeepSpeed's ZeRO 3."""

import torch
from torch import nn

from harness import on_ranks
from shardwright._compat.deepspeed import starting
from shardwright._compat.zero3 import Converter, Gatherer, NotesGathering, full_shape, is_released, shard_of
from shardwright.engines.boundary import engine_of
from shardwright.engines.deepspeed.common import config_for


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(4))

    def forward(self, x):
        return self.weight * x


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Scale(), Scale()

    def forward(self, x):
        return self.first(x) + self.second(x)

    def read_directly(self):
        return self.first.weight.clone()


def start(job):
    """Each parameter is [1, 1, 2, 2], of which no rank was ever given more than its half."""
    engine = engine_of(job.prepare(nn.Linear(1, 1)))
    model, config = Model(), config_for(engine, engine.params)
    with starting(job.device):
        converter = Converter(config)
        for param in model.parameters():
            converter.convert(param, torch.full((2,), job.rank + 1.0))
        return model, Gatherer(model, list(model.parameters()), config, job.device)


def forward(gatherer, method, *args):
    token = gatherer.begin_forward()
    output = method(*args)
    gatherer.end_forward(token)
    return output


@on_ranks(2, ["zero3"], ["cpu"])
def test_a_forward_gathers_what_the_shards_hold_now(job):
    model, gatherer = start(job)
    assert is_released(model.first.weight)
    with torch.no_grad():
        assert forward(gatherer, model, torch.ones(4)).tolist() == [2, 2, 4, 4]
        gatherer.release_all()
        shard_of(model.first.weight).mul_(10)
        assert forward(gatherer, model, torch.ones(4)).tolist() == [11, 11, 22, 22]


@on_ranks(2, ["zero3"], ["cpu"])
def test_a_parameter_is_gathered_when_a_method_reads_it_outside_its_module(job):
    model, gatherer = start(job)
    vars(model)["forward"] = model.forward  # as on a prepared model
    assert forward(gatherer, gatherer.call_as_forward, model.read_directly, (), {}).tolist() == [1, 1, 2, 2]


@on_ranks(2, ["zero3"], ["cpu"])
def test_hooks_never_release_a_persistent_parameter(job):
    model, gatherer = start(job)
    gatherer.make_persistent(model.first.weight)
    gatherer.gather_persistent()
    for _ in range(3):  # DeepSpeed releases by other rules once it has recorded the order of modules
        with torch.no_grad():
            forward(gatherer, model, torch.ones(4))
        assert model.first.weight.tolist() == [1, 1, 2, 2] and is_released(model.second.weight)


@on_ranks(2, ["zero3"], ["cpu"])
def test_a_pass_adds_to_the_gradients_that_are_named_and_overwrites_the_others(job):
    model, gatherer = start(job)
    first, second = model.parameters()
    for accumulating, expected in (([], [3, 3]), ([first], [6, 3]), ([second], [3, 6]), ([], [3, 3])):
        loss = forward(gatherer, model, torch.full((4,), 2.0 + 2 * job.rank, requires_grad=True)).sum()
        gatherer.begin_backward(accumulating)
        loss.backward()
        gatherer.end_backward()
        assert [gatherer.gradient_shard(param).tolist() for param in (first, second)] == [[n, n] for n in expected]


@on_ranks(2, ["zero3"], ["cpu"])
def test_recovery_resets_the_counters_that_the_hooks_keep(job):
    model, gatherer = start(job)

    def counters():
        return {name: value for name, value in vars(model.first).items() if type(value) is int and name != "ds_id"}

    forward(gatherer, model, torch.ones(4, requires_grad=True))
    counted = counters()
    gatherer.recover(model.modules())
    assert counted and all(counted.values()) and counters() == dict.fromkeys(counted, 0)


class Witness:
    def __init__(self):
        self.events = []

    def before(self, param):
        self.events.append(("before", param.tolist()))

    def after(self, param):
        self.events.append(("after", param.tolist()))


@on_ranks(2, ["zero3"], ["cpu"])
def test_a_parameter_tells_when_it_has_its_value_and_when_it_loses_it(job):
    engine, layer, witness = engine_of(job.prepare(nn.Linear(1, 1))), Scale(), Witness()

    class Noting(NotesGathering):
        def on_gathered(self):
            witness.events.append(("gathered", self.tolist()))

    with starting(job.device):
        converter = Converter(config_for(engine, engine.params))
        converter.convert(layer.weight, torch.full((2,), job.rank + 1.0))
    converter.watch_releases(witness.before, witness.after)
    layer.weight.__class__ = Noting
    layer.weight.all_gather()
    layer.weight.partition()
    assert witness.events == [("gathered", [1, 1, 2, 2]), ("before", [1, 1, 2, 2]), ("after", [])]
    assert full_shape(layer.weight) == (4,)
