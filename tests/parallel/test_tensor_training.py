"""`tensor_parallel=N` trains as one process does."""

import copy
import warnings
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn

import shardwright as sw
from harness import adamw, on_ranks, refusal, sgd, train_alone
from zoo import real, splittable
from zoo.splittable import Plain, adapted, qwen3, tied_llama

FSDP = ["fsdp"]


def on_each_rank(value):
    return sw.world().control.gather("the test", value)


@on_ranks(2, FSDP, ["sim"], make=[tied_llama, Plain])
def test_a_split_model_trains_as_in_one_process(job, make):
    job.assert_trains_as_alone(make, tensor_parallel=2, max_grad_norm=0.5)


@pytest.mark.slow
@on_ranks(2, FSDP, ["cpu"])
def test_each_way_to_write_a_pair_trains_as_in_one_process(job):
    """Fused projections, norms on heads, sinks, gathered styles, scaled embeddings, and pairs across modules."""
    models = [splittable.phi3, splittable.neox, qwen3, splittable.gpt_oss, splittable.olmo2, splittable.gemma]
    for make in [*models, real.gpt2, real.bert, real.vit, splittable.Inline, splittable.Encoder]:
        job.assert_trains_as_alone(make, tensor_parallel=2)


@on_ranks(2, FSDP, ["cpu"])
def test_lora_starts_from_rank_0_and_trains_as_in_one_process(job):
    def fresh():
        return adapted(init_lora_weights=True)

    model, opt = job.start(fresh, tensor_parallel=2)
    alone = job.build_alone(fresh)
    job.assert_weights(model, alone, tolerance=0)
    job.run(model, opt)
    job.assert_weights(model, job.run_alone(alone, sgd(alone)))
    batch = job.batch(model)
    with model.disable_adapter(), alone.disable_adapter():
        torch.testing.assert_close(model(**batch).logits, alone(**batch).logits)


def of_logits_changed_in_place(model, batch):
    return model(batch["input_ids"]).logits.div_(2).square().mean()


@pytest.mark.slow
@on_ranks(2, FSDP, ["cpu"])
def test_adapters_and_other_options_combine_with_it(job):
    job.assert_trains_as_alone(splittable.dora, tensor_parallel=2)
    job.assert_trains_as_alone(lambda: adapted(real.gpt2, fan_in_fan_out=True), tensor_parallel=2)
    job.assert_trains_as_alone(tied_llama, tensor_parallel=2, chunked_loss=True)
    job.assert_trains_as_alone(tied_llama, tensor_parallel=2, loss=of_logits_changed_in_place)
    for make in (qwen3, Plain):
        job.assert_trains_as_alone(make, tensor_parallel=2, activation_checkpointing=True, accumulate=2)
    model, opt = job.start(tied_llama, tensor_parallel=2, precision="bf16")
    job.run(model, opt)
    job.assert_weights(model, train_alone(tied_llama, 1, autocast=torch.bfloat16), tolerance=5e-3)


@pytest.mark.slow
@on_ranks(2, FSDP, ["cpu"], timeout=120)
def test_compiled_blocks_pass_gradients_to_a_split_embedding(job):
    def make():
        return qwen3(attention_bias=True, num_hidden_layers=1)

    with patch("torch.compile", partial(torch.compile, backend="aot_eager")):  # which needs no C++ compiler
        job.assert_trains_as_alone(make, tensor_parallel=2, compile=True, activation_checkpointing=True)


@pytest.mark.slow
@on_ranks(4, FSDP, ["cpu"])
def test_it_combines_with_data_and_context_parallelism(job):
    job.assert_trains_as_alone(qwen3, tensor_parallel=2, context_parallel=2, max_grad_norm=0.5)
    job.assert_trains_as_alone(adapted, tensor_parallel=2, context_parallel=2)


@pytest.mark.slow
@on_ranks(4, FSDP, ["cpu"])
def test_four_ranks_split_what_they_divide(job):
    job.assert_trains_as_alone(Plain, tensor_parallel=4)
    job.assert_trains_as_alone(tied_llama, tensor_parallel=4)  # whose two key heads keep attention replicated


def noisy():
    return Plain(lambda: nn.Sequential(nn.GELU(), nn.Dropout(0.5)), dropout=0.5)


@on_ranks(2, FSDP, ["sim"])
def test_dropout_differs_inside_pairs_agrees_outside_and_repeats_when_recomputed(job):
    weights = []
    for recompute in (False, True):
        model, opt = job.start(noisy, tensor_parallel=2, activation_checkpointing=recompute)
        block, masks = model.blocks[1], {}
        watched = {"heads": block.attention.on_weights, "features": block.feed[1], "output": block.attention.on_output}
        for name, module in watched.items():
            seen = masks[name] = []
            module.register_forward_hook(lambda _, __, output, seen=seen: seen.append((output == 0).tolist()))
        sw.seed(1)
        job.run(model, opt, range(2))
        first, second = on_each_rank(masks)
        assert first["output"] == second["output"]
        for name in ("heads", "features"):
            assert first[name][0] != second[name][0]
            assert first[name][0] != first[name][-1]
        weights.append(job.weights(model))
    torch.testing.assert_close(*weights, atol=1e-6, rtol=0)


@pytest.mark.slow
@on_ranks(2, FSDP, ["cpu"])
def test_replicas_never_drift(job):
    def with_lora():
        return adapted(lambda: qwen3(attention_dropout=0.2), lora_dropout=0.3).requires_grad_()

    for make in (noisy, with_lora):
        plan = sw.explain(job.build_alone(make), world_size=2, tensor_parallel=2, device="cpu")
        replicated = [info.fqn for info in plan.models[0].tensors if info.kind == "parameter" and not info.split]
        model, opt = job.start(make, adamw, tensor_parallel=2, audit=False)
        job.run(model, opt, range(15))
        first, second = on_each_rank({fqn: model.get_parameter(fqn).to_local().tolist() for fqn in replicated})
        assert len(first) > 10
        assert first == second


@on_ranks(2, FSDP, ["cpu"])
def test_the_script_sees_a_whole_model(job):
    model, alone = job.prepare(job.build(real.gpt2), tensor_parallel=2).eval(), job.build_alone(real.gpt2).eval()
    ids = job.batch(model)["input_ids"]
    assert model.transformer.h[0].attn.split_size == 16
    torch.testing.assert_close(model(ids).logits, alone(ids).logits)
    settings = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(model.generate(ids, **settings), alone.generate(ids, **settings))

    for each in (model, alone):
        each.set_attn_implementation("eager")
    with refusal("output_attentions", "sw.unsharded"):
        model(ids, output_attentions=True)
    expected = alone(ids, output_attentions=True).attentions
    with sw.unsharded(model):
        torch.testing.assert_close(model(ids, output_attentions=True).attentions, expected)
        copied = copy.deepcopy(model)
    torch.testing.assert_close(copied(ids).logits, alone(ids).logits)
    torch.testing.assert_close(model(ids).logits, alone(ids).logits)


def perceptron():
    """Each of its layers is a block, so its pairs reach from one block into another."""
    model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(8, 8), nn.Tanh())))
    model.batch = lambda generator: {"input": torch.randn(3, 8, generator=generator)}
    return model


@on_ranks(2, FSDP, ["cpu"])
def test_a_sequence_of_layers_trains_as_in_one_process(job):
    def loss(model, batch):
        return model(batch["input"]).square().mean()

    for recompute in (False, True):
        job.assert_trains_as_alone(perceptron, loss=loss, tensor_parallel=2, activation_checkpointing=recompute)


@on_ranks(2, FSDP, ["cpu"])
def test_a_token_beyond_a_split_vocabulary_raises_as_in_one_process(job):
    model = job.prepare(job.build(partial(tied_llama, num_hidden_layers=1)), tensor_parallel=2)
    with pytest.raises(IndexError):
        model(torch.tensor([[1, splittable.VOCABULARY]]))


def by_hand(model, job):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = init_device_mesh(job.device_type, (job.size // 2, 2), mesh_dim_names=("data", "tensor"))
    styles = {
        "colwise": ColwiseParallel,
        "rowwise": RowwiseParallel,
        "embedding_rowwise": lambda: RowwiseParallel(input_layouts=Replicate()),
        "colwise_gather_output": lambda: ColwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(
        model.to(job.device), mesh["tensor"], {fqn: styles[name]() for fqn, name in model.tp_plan.items()}
    )
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh["data"])
    return model


@on_ranks(2, FSDP, ["sim"])
def test_a_step_has_fewer_collectives_than_hand_written_code(job):
    def make():
        return splittable.causal("Llama")

    def count(model, opt):
        batch = {name: ids.to(job.device) for name, ids in real.tokens(torch.Generator().manual_seed(0)).items()}
        for _ in range(4):
            with job.counting() as counts:
                model(**batch).loss.backward()
                opt.step()
                opt.zero_grad()
        return counts

    ours = count(*job.start(make, tensor_parallel=2, audit=False))
    model = by_hand(job.build_alone(make), job)
    theirs = count(model, sgd(model))
    # A block has two all-reduces forward. Backward it has two here, and by hand one for each of five columns.
    assert (ours["collectives"], theirs["collectives"]) == (2 * 4 + 3, 2 * 7 + 3)
    assert ours["syncs"] <= theirs["syncs"]


@on_ranks(2, FSDP, ["cpu"])
def test_a_column_that_is_called_alone_warns_and_a_module_swapped_into_a_pair_is_refused(job):
    alone, x = job.build_alone(Plain), torch.ones(1, splittable.WIDTH)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*is called outside")
        model, _ = job.start(Plain, tensor_parallel=2, activation_checkpointing=True)
        model(**job.batch(model)).backward()
    feed = model.blocks[0].feed
    with torch.no_grad():
        with pytest.warns(UserWarning, match="feed.0 is called outside .*sw.unsharded"):
            feed[0](x)
        with sw.unsharded(model):
            torch.testing.assert_close(feed[0](x), alone.blocks[0].feed[0](x))
    feed[1] = nn.Softmax(-1)
    for mode in (torch.no_grad, torch.enable_grad):
        with mode(), refusal("feed.1 cannot be added after prepare()"):
            model(**job.batch(model))
