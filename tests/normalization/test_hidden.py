"""Hidden modules and tensors are placed, and the model still means what it meant."""

import copy
import functools
import pickle
import types
from collections import OrderedDict, deque

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import shardwright as sw
from harness import ALL, assert_close, on_ranks, refusal, run_on_ranks, sgd, train_alone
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


class Forgot(plain.HiddenButTrained):
    also_trained = list


@on_ranks(2, ALL)
def test_a_mistake_is_warned_of_once_and_hidden_train_mends_it(job):
    import gc
    import warnings

    gc.collect()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        job.start(Forgot)
    ours = [str(warning.message) for warning in caught if "shardwright" in str(warning.message)]
    assert len(ours) == (job.rank == 0) and all("hidden={'layers': 'train', 'gains': 'train'}" in text for text in ours)
    model, opt = job.start(Forgot, hidden={"layers": "train", "gains": "train"})
    job.run(model, opt)
    job.assert_weights(model, train_alone(plain.HiddenButTrained, job.size))


@on_ranks(2, ALL)
def test_a_deliberately_hidden_module_keeps_its_mode_and_a_bank_stays_on_the_cpu(job):
    model = job.build(plain.Captioner)
    model.vision_tower[0].eval()
    model.bank = torch.zeros(3)
    model = job.prepare(model, hidden={"bank": "ignore"}).train()
    assert not model.vision_tower[0].training and model.bank.is_cpu
    assert job.weights(model).keys() == Net().state_dict().keys()
    with refusal("'bnak'", "'bank'"):
        job.prepare(model_with(bank=torch.zeros(3)), hidden={"bnak": "ignore"})


def model_with(**attributes):
    model = Net()
    vars(model).update(attributes)
    return model


def test_nothing_is_adopted_from_data_or_a_trainer():
    class Trainer:
        def __init__(self):
            self.other_model = nn.Linear(2, 2)

    data = torch.utils.data.TensorDataset(torch.zeros(3))
    model = model_with(trainer=Trainer(), data=data, words=["word"] * 10**6)
    assert sw.explain(model).to_dict()["registered"] == []


@on_ranks(1, ["single"])
def test_a_normalized_model_can_be_copied_and_pickled(job):
    model = sw.normalize(job.build(plain.HiddenButTrained), hidden={"layers": "train"}, dtypes={"head": "keep"})
    batch = {name: value.to(job.device) for name, value in job.batch(model).items()}
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin(**batch) == model(**batch) and twin.layers[0] is not model.layers[0]
        assert any(weight is twin.layers[0].weight for weight in twin.parameters())


class Precise(Net):
    _keep_in_fp32_modules = ("head",)

    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", torch.rand(3))
        self.phases = nn.Parameter(torch.randn(3, dtype=torch.complex64), False)
        self.counts = nn.Parameter(torch.arange(3), False)


@on_ranks(2, ["ddp", "fsdp", "zero2"])
def test_what_must_stay_wide_is_never_narrowed(job):
    model, opt = job.start(Precise, precision="bf16-true", dtypes={"blocks.1.norm": torch.float32})
    job.run(model, opt)
    dtypes = {key: value.dtype for key, value in job.weights(model).items()}
    assert [dtypes[key] for key in ("stem.weight", "phases", "counts")] == [
        torch.bfloat16,
        torch.complex64,
        torch.int64,
    ]
    assert {dtypes[key] for key in ("frequencies", "head.weight", "blocks.1.norm.bias")} == {torch.float32}


@on_ranks(2, ["fsdp"])
def test_a_model_that_is_compiled_or_wrapped_already_is_refused_by_name(job):
    with refusal("torch.compile", "compile=True"):
        job.prepare(torch.compile(Net()))
    with refusal("DistributedDataParallel", "engine="):
        job.prepare(nn.parallel.DistributedDataParallel(Net().to(job.device)))
