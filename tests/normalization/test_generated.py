"""Generated models, which hide their parts in any nesting, train as in one process."""

import functools
import types
from collections import OrderedDict, deque

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from harness import assert_close, run_on_ranks, sgd, train_alone
from zoo import plain
from zoo.plain import WIDTH, Net

HOLDERS = {
    "list": (lambda item: [1, item], lambda held: held[1]),
    "tuple": (lambda item: (item,), lambda held: held[0]),
    "dict": (lambda item: OrderedDict({"a.b": item}), lambda held: held["a.b"]),
    "deque": (lambda item: deque([item]), lambda held: held[0]),
    "object": (lambda item: types.SimpleNamespace(item=item), lambda held: held.item),
    "slots": (plain.Slotted, lambda held: held.layer),
    "record": (lambda item: plain.Record(item, None), lambda held: held.layer),
    "partial": (lambda item: functools.partial(print, item), lambda held: held.args[0]),
}


class Generated(Net):
    """Each part is (kind, holders around it, frozen, dtype, an earlier part that it repeats or is tied to)."""

    def __init__(self, parts):
        super().__init__()
        self.parts, made = parts, [self.stem]
        for number, (kind, holders, frozen, dtype, source) in enumerate(parts):
            item = earlier = made[source % len(made)]
            if kind == "tensor":
                item = torch.randn(WIDTH).to(dtype)
            elif kind == "parameter":
                item = nn.Parameter(torch.randn(WIDTH).to(dtype), not frozen)
            elif kind != "alias":
                item = nn.Linear(WIDTH, WIDTH).to(dtype).requires_grad_(not frozen)
                if kind == "tied" and isinstance(earlier, nn.Linear):
                    item.weight = earlier.weight
            made.append(item)
            for name in holders:
                item = HOLDERS[name][0](item)
            setattr(self, f"part{number}", item)
        self.cycle = {"model": self}

    def items(self):
        held = [(getattr(self, f"part{number}"), part[1]) for number, part in enumerate(self.parts)]
        return [
            functools.reduce(lambda value, name: HOLDERS[name][1](value), names[::-1], item) for item, names in held
        ]

    def tensors(self):
        return [t for item in self.items() for t in (item.parameters() if isinstance(item, nn.Module) else [item])]

    also_trained = tensors

    def features(self, x):
        for item in self.items():
            x = item(x).tanh() if isinstance(item, nn.Module) else x + item
        return self.encode(x)


def holds_the_contract(job, parts):
    def widened():
        model = Generated(parts)
        for tensor in model.tensors():
            tensor.data = tensor.data.float()
        return model

    model = job.build(lambda: Generated(parts))
    old, before = model.state_dict(), [item for item in model.items() if isinstance(item, nn.Module)]
    model, opt = job.prepare(model, sgd(model), precision="fp32")
    assert {tensor.device for tensor in model.tensors()} == {job.device}
    assert [item for item in model.items() if isinstance(item, nn.Module)] == before
    job.run(model, opt)
    alone, weights = train_alone(widened, job.size), job.weights(model)
    assert_close({key: weights[key] for key in old}, alone.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(model(**job.batch(model)).cpu(), alone(**job.batch(model)), atol=1e-5, rtol=0)
    model.load_state_dict(old)


PART = st.tuples(
    st.sampled_from(["module", "tied", "alias", "parameter", "tensor"]),
    st.lists(st.sampled_from(sorted(HOLDERS)), max_size=3),
    st.booleans(),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    st.integers(0, 4),
)


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero2", "zero3", "fairscale2"])
@settings(max_examples=15, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(parts=st.lists(PART, min_size=1, max_size=5))
def test_random_nestings_aliases_ties_and_dtypes(engine, parts):
    run_on_ranks(holds_the_contract, 2, engine, "sim", None, parts=parts)
