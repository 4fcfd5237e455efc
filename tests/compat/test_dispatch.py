"""A dispatch mode sees what a step does, and a tensor without memory keeps native code out."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from shardwright._compat import dispatch


class Recorder(dispatch.DispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append(operator)
        return operator(*args, **(kwargs or {}))


def test_the_mode_sees_autocasts_copies_reads_of_scalars_and_the_backward_pass():
    layer, x = torch.nn.Linear(2, 2), torch.ones(2, 2)
    with Recorder() as recorder:
        with torch.autocast("cpu", torch.bfloat16):
            loss = layer(x).tanh().sum()
        dispatch.run_backward(loss)
        loss.item()
    assert {dispatch.CAST, dispatch.READ_SCALAR, torch.ops.aten.tanh_backward.default} <= set(recorder.seen)


def test_a_function_mode_stays_on_while_the_backward_pass_recomputes():
    class Counting(TorchFunctionMode):
        calls = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.calls += function is torch.sin
            return function(*args, **(kwargs or {}))

    with Counting() as mode:
        dispatch.run_backward(checkpoint(torch.sin, torch.ones((), requires_grad=True), use_reentrant=False))
    assert mode.calls == 2


def test_a_schema_says_whether_an_operator_takes_a_device():
    assert dispatch.takes_device(torch.ops.aten.zeros.default)
    assert not dispatch.takes_device(torch.ops.aten.promote_types.default)


def test_the_address_of_a_tensor_without_memory_cannot_be_taken():
    class Hollow(torch.Tensor):
        __torch_function__ = dispatch.NO_TORCH_FUNCTION
        __torch_dispatch__ = classmethod(lambda *_: None)

    tensor = dispatch.without_memory(Hollow, (2,), (1,), 0, torch.float32, torch.device("cpu"), 8)
    with pytest.raises(RuntimeError) as raised:
        tensor.data_ptr()
    assert dispatch.is_memory_access(raised.value)
