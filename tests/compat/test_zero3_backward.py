"""Canary: ZeRO 3 gathers a module for its backward on request."""

from torch import nn

from harness import on_ranks
from shardwright._compat.zero3 import is_released
from shardwright._compat.zero3_backward import begin_backward_of
from shardwright.engines.boundary import engine_of


@on_ranks(2, ["zero3"], ["cpu"])
def test_only_that_modules_parameters_are_gathered(job):
    model = job.prepare(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))
    engine = engine_of(model)
    for _ in range(2):
        begin_backward_of(engine.gatherer, model[1])
    assert [is_released(param) for param in model.parameters()] == [True, True, False, False]
