"""A trace allocates nothing, leaves nothing behind, and says what it could not see."""

import copy
import functools
import itertools
import random

import numpy
import pytest
import torch
from torch import nn

import shardwright as sw
from harness import on_ranks, refusal
from harness.oracle import build
from zoo import plain, real, sized
from zoo.sized import Stack

X = torch.zeros(4, 64)


def estimates(model, example, **options):
    return sw.explain(model, example=example, device="cpu", **options).to_dict()["forecast"]["estimates"]


class Restless(Stack):
    """Its forward changes all that it can reach."""

    def __init__(self):
        super().__init__()
        self.norm, self.history, self.calls, self.notes = nn.BatchNorm1d(64), [], 0, plain.Plain()
        self.table = torch.zeros(3)

    def forward(self, x):
        self.calls += 1
        self.history.append(x.mean())
        self.notes.seen = True
        self.table.add_(random.random() + numpy.random.rand())
        self.cache = torch.rand(3)
        return super().forward(nn.functional.dropout(self.norm(x) + 1))


def test_the_model_and_the_random_streams_stay_as_they_were():
    model = Restless().eval()
    before, attributes = copy.deepcopy(model.state_dict()), [dict(vars(module)) for module in model.modules()]
    sw.seed(0)
    sw.explain(model, example=X, activation_checkpointing=True, precision="bf16")
    drawn = random.random(), numpy.random.rand(), torch.rand(()).item()
    sw.seed(0)
    assert drawn == (random.random(), numpy.random.rand(), torch.rand(()).item())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    for module, old in zip(model.modules(), attributes, strict=True):
        assert vars(module).keys() == old.keys() and all(vars(module)[name] is old[name] for name in old)
        assert not module._forward_hooks and not module._forward_pre_hooks
    assert (model.history, model.table.tolist(), hasattr(model.notes, "seen")) == ([], [0, 0, 0], False)
    assert all(param.grad is None for param in model.parameters())


MODELS = [plain.Captioner, plain.HiddenButTrained, plain.HidesEverywhere, plain.TiedAcrossBlocks, plain.RepeatsABlock]
MODELS += [plain.CheckpointsItself, plain.InPlaceOnViews, plain.Attends, plain.Recurrent, plain.ReadsAChildsWeight]
MODELS += [plain.OddShapes, plain.ConvNet, real.t5, real.bert, real.eager_mixtral, real.lora]


@on_ranks(2, ["ddp", "fsdp"], ["cpu", "sim"], make=MODELS)
def test_a_traced_model_trains_as_in_one_process(job, make):
    job.assert_trains_as_alone(make, example=job.batch(build(make)))


def test_a_model_far_larger_than_the_host_is_traced():
    with torch.device("meta"):
        model = Stack(2**17)
    memory = sw.explain(model, example=torch.zeros(1, 1).expand(2**16, 2**17), device="cpu").memory
    one_block = 2**16 * 2**17 * 4 * (1 + 4 + 4)
    assert 8 * one_block < memory.activations < 9 * one_block + 2**38


def test_masks_keep_their_values_so_the_model_takes_its_own_path():
    model, batch = sized.llama()
    padded = {**batch, "attention_mask": batch["attention_mask"].index_fill(1, torch.tensor([0]), 0)}
    plain_plan, padded_plan = (sw.explain(model, example=each, device="cpu") for each in (batch, padded))
    assert padded_plan.memory.activations > plain_plan.memory.activations
    assert not plain_plan.forecast.estimates and not padded_plan.forecast.estimates


def test_routing_and_a_loss_outside_the_model_are_called_estimates():
    (routing,) = estimates(*sized.mixtral())
    assert "model.model.layers.0.mlp.experts" in routing and "routing is counted as even" in routing
    (loss,) = estimates(nn.Linear(64, 3), X)
    assert "returns no loss" in loss


class Native(nn.Module):
    def __init__(self, pack=lambda output: output):
        super().__init__()
        self.weight, self.pack = nn.Parameter(torch.ones(64)), pack

    def forward(self, x):
        x.data_ptr()
        return self.pack(x * self.weight)


class Unpacks(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.native, self.count = Native(lambda output: [output] * count), count

    def forward(self, x):
        outputs = self.native(x)
        assert len(outputs) == self.count
        return outputs[0]


def test_a_module_that_needs_real_tensors_is_estimated_or_else_its_block():
    model = Stack()
    model.blocks[3].append(Native())
    (estimate,) = estimates(model, X)
    assert estimate.startswith("Native needs real tensors")
    for count, named in ((2, "Native"), (3, "Unpacks")):
        model.blocks = nn.ModuleList([Unpacks(count), Unpacks(count)])
        assert estimates(model, X)[-1].startswith(f"{named} needs real tensors")
    with refusal("example= cannot be traced: model needs real tensors", "Leave example= out"):
        estimates(Native(), X)


def test_a_cache_outside_the_model_keeps_working_and_a_kept_activation_says_why_it_is_empty():
    mask, kept = functools.cache(lambda size: torch.ones(size).cumsum(0)), []

    class Cached(Stack):
        def forward(self, x):
            return super().forward(x * mask(64))

    model = Cached()
    model.head.register_forward_hook(lambda _module, _args, output: kept.append(output))
    estimates(model, X)
    assert model(X + 1) == Stack.forward(model, (X + 1) * torch.arange(1.0, 65))
    with refusal("has no values", "example="):
        kept[0].sum()


@on_ranks(1, ["single"])
def test_recomputed_blocks_leave_no_16_bit_copies_of_their_weights(job):
    model, _ = job.start(lambda: Stack(256), precision="bf16", activation_checkpointing=True)
    model(torch.zeros(1, 256)).backward()
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    model(torch.zeros(1, 256))
    one_block = 2 * 256 * 1024 * 2
    assert torch.accelerator.max_memory_allocated() - before == pytest.approx(one_block, rel=0.5)


@on_ranks(1, ["single"], ["cpu", "sim"])
def test_recurrent_layers_and_operators_without_a_meta_kernel_are_traced(job):
    class Speech(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(8, 8)

        def forward(self, x, labels):
            return nn.functional.ctc_loss(self.lstm(x)[0].log_softmax(-1), labels, *torch.tensor([[20, 20], [3, 3]]))

    plan = sw.explain(Speech(), example=(torch.zeros(20, 2, 8), torch.ones(2, 3, dtype=torch.int64)), **job.options)
    assert plan.memory.activations > 0 and not any("real tensors" in each for each in plan.forecast.estimates)


def test_a_hook_that_removes_itself_is_still_there():
    model, calls = Stack(), []
    handle = model.head.register_forward_pre_hook(lambda *_: calls.append(handle.remove()))
    estimates(model, X)
    calls.clear()
    model(X), model(X)
    assert len(calls) == 1


def test_sanity_checks_pass_and_a_generator_of_the_models_is_not_drawn_from():
    class Careful(Stack):
        def forward(self, x):
            loss = super().forward(x + torch.randn(64, generator=self.generator))
            if not torch.isfinite(loss) or loss.isnan().any() or loss.item() >= 1:
                raise FloatingPointError
            return loss

    model = Careful()
    model.generator = torch.Generator().manual_seed(0)
    assert "depends on the weights' values" in estimates(model, X)[0]
    assert torch.equal(model.generator.get_state(), torch.Generator().manual_seed(0).get_state())


def test_grouped_experts_keep_about_as_much_as_those_in_a_loop():
    model, batch = sized.mixtral()
    looped = sw.explain(model, example=batch, device="cpu").memory.activations
    model.set_experts_implementation("grouped_mm")
    assert sw.explain(model, example=batch, device="cpu").memory.activations == pytest.approx(looped, rel=0.2)


def test_native_code_gets_the_integers_that_follow_from_the_example():
    class Gridded(Stack):
        def forward(self, x, grid):
            rows = torch.tensor([grid[0] * grid[1], grid[1]]).sum()
            return super().forward(x.tensor_split(rows[None].cpu())[0])

    def activations(*grid):
        return sw.explain(
            Gridded(), example=(torch.zeros(512, 64), torch.tensor(grid)), device="cpu"
        ).memory.activations

    assert activations(15, 32) == pytest.approx(2 * activations(15, 16), rel=0.05)


def test_generators_counters_and_arrays_of_the_models_own_do_not_advance():
    class Drawing(Stack):
        def __init__(self):
            super().__init__()
            self.sources = random.Random(0), numpy.random.default_rng(0), itertools.count(), numpy.zeros(1)

        def draw(self):
            python, generator, counter, array = self.sources
            array += 1
            return python.random(), generator.random(), next(counter), array.item()

        def forward(self, x):
            return super().forward(x * sum(self.draw()))

    estimates(model := Drawing(), X)
    assert model.draw() == Drawing().draw()
