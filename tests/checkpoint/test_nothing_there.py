"""`load_state` with no checkpoint raises what scripts for accelerate catch."""

import traceback

import pytest

import shardwright as sw
from harness import on_ranks

pytest.importorskip("accelerate")


@on_ranks(1, ["single"], ["cpu"], fresh=True)
def test_it_is_a_value_error_that_shows_as_a_refusal(job):
    with pytest.raises(ValueError) as caught:
        sw.Accelerator(cpu=True).load_state(job.folder / "missing")
    assert isinstance(caught.value, sw.ShardwrightError)
    assert traceback.format_exception_only(caught.value)[0].startswith("shardwright.ShardwrightError: load_state()")
