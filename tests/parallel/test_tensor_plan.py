"""What `tensor_parallel=N` splits, what it leaves replicated, and what the plan says of both."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from harness import refusal
from zoo import real, splittable
from zoo.splittable import WIDTH, Plain, tied_llama


def plan_of(model, ranks=2, **options):
    return sw.explain(model, world_size=2 * ranks, tensor_parallel=ranks, device="cpu", **options)


def splits_of(model, **options):
    return {info.fqn: info.split for info in plan_of(model, **options).models[0].tensors}


def test_the_plan_says_what_stays_replicated_and_why():
    with torch.device("meta"):
        model = tied_llama(hidden_size=18, num_attention_heads=9, num_key_value_heads=3)
    streams = torch.get_rng_state()
    plan = plan_of(model)
    assert torch.equal(streams, torch.get_rng_state())
    data = json.loads(json.dumps(plan.to_dict()))
    assert data["mesh"] == {"data": 2, "context": 1, "tensor": 2, "shard": 2}
    assert data["split"]["model.layers.1.mlp.down_proj"] == "row"
    assert data["replicated"].keys() == {f"model.layers.{n}.self_attn.{x}_proj" for n in range(2) for x in "qkvo"}
    line = next(line for line in str(plan).splitlines() if line.startswith("  replicated"))
    assert "layers.*.self_attn.k_proj" in line
    assert "2 does not divide the number of heads" in line
    assert not plan_of(model, ranks=3).to_dict()["replicated"].keys() - {"lm_head", "model.embed_tokens"}


def test_fused_projections_are_split_by_section():
    phi3 = splits_of(splittable.phi3())
    assert phi3["model.layers.0.self_attn.qkv_proj.weight"] == (0, (16, 8, 8))
    assert phi3["model.layers.0.mlp.gate_up_proj.weight"] == (0, (24, 24))
    assert splits_of(real.gpt2())["transformer.h.0.attn.c_attn.weight"] == (1, (16, 16, 16))
    assert splits_of(splittable.neox())["gpt_neox.layers.0.attention.query_key_value.bias"] == (0, (48,))
    assert splits_of(splittable.Inline())["blocks.0.qkv.weight"] == (0, (16, 16, 16))
    assert splits_of(Plain())["blocks.1.attention.mix.weight"] == (0, (16, 16, 16))


def test_tied_embeddings_are_split_together_or_not_at_all():
    both = {"model.embed_tokens", "lm_head"}
    assert both <= plan_of(tied_llama()).to_dict()["split"].keys()
    assert plan_of(tied_llama(vocab_size=51)).to_dict()["replicated"].keys() == both
    assert "chunked_loss" in plan_of(tied_llama(), chunked_loss=True).to_dict()["replicated"]["lm_head"]


def test_a_4_bit_layer_stays_replicated():
    bitsandbytes = pytest.importorskip("bitsandbytes")
    model = Plain()
    model.blocks[0].feed[0] = bitsandbytes.nn.Linear4bit(WIDTH, 24, quant_type="nf4").to("cpu")
    plan = plan_of(model).to_dict()
    assert plan["replicated"]["blocks.0.feed.0"] == plan["replicated"]["blocks.0.feed.2"] == "its weight is 4-bit"
    assert "blocks.0.attention.mix" in plan["split"]


class Digits(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.hidden, self.out = nn.Conv2d(1, 2, 4, stride=4), nn.Linear(98, 8), nn.Linear(8, 10)

    def forward(self, images):
        return self.out(self.hidden(self.conv(images).flatten(1)).relu())


def test_a_pair_is_found_behind_a_convolution():
    assert plan_of(Digits()).to_dict()["split"] == {"hidden": "column", "out": "row"}


class Feed(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.up, self.down, self.code = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), code
        self.ramp = 0.0

    def forward(self, x):
        return self.code(self, x)


def centered(x, strength):
    return x - strength * x.mean(-1, keepdim=True)


def keeps_its_activations(feed, x):
    feed.last = feed.up(x)
    return feed.down(feed.last)


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (lambda feed, x: feed.down(feed.up(x).softmax(-1)), "mixes features"),
        (lambda feed, x: feed.down(feed.up(x) + torch.ones(WIDTH)), "fails on a rank's part"),
        (lambda feed, x: feed.down(feed.up(x) * x.mean(-1, keepdim=True)), "enter the pair"),
        (lambda feed, x: feed.down(feed.up(x)) + F.linear(x, feed.up.weight), "reads its weight directly"),
        (lambda feed, x: feed.down(feed.up(x) * feed.up(-x)), "more than once"),
        (lambda feed, x: feed.down(centered(feed.up(x), feed.ramp)), "mixes features"),
        (lambda feed, x: feed.down(centered(feed.up(x), float(feed.training))), "mixes features"),
        (lambda feed, x: feed.down(centered(feed.up(x), float(not feed.training))), "mixes features"),
        (keeps_its_activations, "returns or keeps"),
    ],
)
def test_a_pair_that_would_be_wrong_stays_replicated(code, reason):
    model = Plain()
    model.blocks[0].feed = Feed(code)
    plan = plan_of(model).to_dict()
    assert reason in plan["replicated"]["blocks.0.feed.up"]
    assert plan["split"]["blocks.1.feed.0"] == "column"


def test_a_declared_plan_is_followed_and_refused_if_it_is_wrong():
    from torch.distributed.tensor.parallel import RowwiseParallel

    model = Plain()
    model.tp_plan = {"blocks.*.feed.0": "colwise", "blocks.*.feed.2": RowwiseParallel(), "head": "diagonal"}
    plan = plan_of(model).to_dict()
    assert plan["split"].keys() == {f"blocks.{block}.feed.{layer}" for block in (0, 1) for layer in (0, 2)}
    assert "tp_plan does not split" in plan["replicated"]["blocks.0.attention.mix"]
    assert "'diagonal' is not supported" in plan["replicated"]["head"]

    model.blocks[1].feed[1] = nn.Softmax(-1)
    with refusal("model.blocks.1.feed.0", "other numbers", "colwise_gather_output"):
        plan_of(model)
    model.tp_plan = {"blocks.*.feed.0": "colwise_gather_output", "blocks.*.feed.2": "rowwise_split_input"}
    assert plan_of(model).to_dict()["split"]["blocks.1.feed.2"] == "row_scattered"


def test_mistakes_in_a_declared_plan_are_named():
    from torch.distributed.tensor import Shard
    from torch.distributed.tensor.parallel import RowwiseParallel, SequenceParallel

    model = Plain()
    model.tp_plan = {"blocks.*.feed.0": "colwise", "blocks.*.feed.2": RowwiseParallel(output_layouts=Shard(1))}
    model.tp_plan |= {"blocks.*.nrom": "colwise", "blocks.*.norm": SequenceParallel()}
    by_token, misspelt, unsupported = plan_of(model).to_dict()["warnings"]
    assert "stay whole" in by_token
    assert "'blocks.*.nrom' matches no module" in misspelt
    assert "'SequenceParallel'" in unsupported
    model.tp_plan = {"blocks.*.feed.0": "rowwise", "blocks.*.feed.2": "colwise"}
    with refusal("Make model.blocks.0.feed.0 'colwise' and model.blocks.0.feed.2 'rowwise'"):
        plan_of(model)


def test_a_model_of_which_nothing_can_be_split_is_refused():
    with refusal("tensor_parallel=5 can split no layer", "model.blocks.*.feed.0", "width of 24"):
        plan_of(Plain(), ranks=5)
