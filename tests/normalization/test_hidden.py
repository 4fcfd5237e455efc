"""Hidden modules and tensors are placed, and the model still means what it meant."""

import copy
import pickle

import torch
from torch import nn

import shardwright as sw
from harness import ALL, on_ranks, refusal, train_alone
from zoo import plain
from zoo.plain import Net


class Forgot(plain.HiddenButTrained):
    also_trained = list


@on_ranks(2, ALL)
def test_a_mistake_is_warned_of_once_and_hidden_train_mends_it(job):
    import warnings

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


@on_ranks(2, ["ddp", "fsdp", "zero2"], one_rank=True)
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
