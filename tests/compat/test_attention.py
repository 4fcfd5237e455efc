"""Canaries for how transformers finds attention functions and collects outputs."""

import pytest
import torch

from shardwright._compat import attention
from zoo.sequences import causal_lm, ids


def test_the_check_passes():
    pytest.importorskip("transformers.modeling_utils")
    attention.check()


@pytest.mark.parametrize("name", ["eager", "sdpa"])
def test_a_block_looks_its_function_up_when_it_runs_and_sees_what_is_collected(name):
    model, seen = causal_lm(attention=name), []

    def wrap(function):
        seen.append({key: len(values) for key, values in attention.collected_outputs().items()})
        return function

    with attention.attention_functions_wrapped(wrap):
        output = model(ids(1, 3), output_hidden_states=True)
    assert seen[0] == {"hidden_states": 0} and seen[-1] == {"hidden_states": 2}
    assert attention.is_cache(output.cache)
    seen.clear()
    model(ids(1, 3))
    assert not seen and not attention.collected_outputs()


def test_a_function_mode_sees_torchs_attention_as_the_builtin():
    seen, x = [], torch.ones(1, 2, 2)

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)

    with Mode():
        torch.nn.functional.scaled_dot_product_attention(x, x, x)
    assert seen == [attention.SDPA]
