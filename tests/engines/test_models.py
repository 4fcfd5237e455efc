"""Conformance: the models that people write train as in one process, on every engine."""

from harness import ALL, on_ranks
from zoo import plain


@on_ranks(2, ALL, make=plain.HABITS)
def test_a_model_trains_as_in_one_process(job, make):
    job.assert_trains_as_alone(make)
