"""QLoRA with a sharded base: bitsandbytes' 4-bit weights under FSDP."""

import functools
import gc
import json

import pytest
import torch
from torch import nn

import shardwright as sw
from harness import adamw, assert_close, on_ranks, refusal, train_alone
from zoo import real

bnb = pytest.importorskip("bitsandbytes")
peft = pytest.importorskip("peft")

WIDTH = 72  # neither the blocks of 64 nor the bytes come out even


class Block(nn.Module):
    def __init__(self, **settings):
        super().__init__()
        self.base = bnb.nn.Linear4bit(WIDTH, WIDTH, **settings).requires_grad_(False)
        self.gain = nn.Parameter(torch.rand(WIDTH))

    def forward(self, x):
        return x + torch.tanh(self.base(x * self.gain))


class Mixed(nn.Module):
    """Every kind of 4-bit layer, waiting for its move. The head is the root's, and reads a block's weight."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            [
                Block(quant_type="nf4"),
                Block(quant_type="fp4", compress_statistics=False, quant_storage=torch.bfloat16),
                Block(quant_type="nf4", compress_statistics=False, quant_storage=torch.float32),
                Block(quant_type="fp4", quant_storage=torch.float16),
            ]
        )
        self.head = bnb.nn.Linear4bit(WIDTH, 8, bias=False, quant_type="nf4")

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        weight = self.blocks[1].base.weight
        return self.head(x + bnb.matmul_4bit(x, weight, weight.quant_state)).square().mean()

    def batch(self, generator):
        return {"x": torch.randn(3, WIDTH, generator=generator)}


def quantized():
    return Mixed().to("cpu")


def without_compiling():
    """On a device that it has no kernels for, bitsandbytes would spend half a minute in the compiler."""
    return torch.compiler.set_stance("force_eager")


def exact_inference(model):
    """On some processors bitsandbytes would round the scales to 16 bits at the first evaluation, and for good."""
    for module in model.modules():
        if isinstance(module, bnb.nn.Linear4bit):
            module.support_avx512bf16_for_cpu = False
    return model


def assert_same_state(job, model, alone, tolerance=1e-5):
    """Packed values are compared as bytes: in a float dtype, some of them are NaNs."""
    packed = {key for key, weight in alone.named_parameters() if isinstance(weight, bnb.nn.Params4bit)}
    ours, theirs = job.weights(model), alone.state_dict()
    assert all((ours[key].dtype, ours[key].shape) == (theirs[key].dtype, theirs[key].shape) for key in packed)
    sides = ({k: v.view(torch.uint8) if k in packed else v for k, v in side.items()} for side in (ours, theirs))
    assert_close(*sides, tolerance)


def four_bit_bytes(model):
    weights = [weight for weight in model.parameters() if isinstance(weight, bnb.nn.Params4bit)]
    return sum(weight.nbytes + weight.quant_state.absmax.nbytes for weight in weights)


@on_ranks(2, ["fsdp"], ["sim"], one_rank=True, make=[Mixed, quantized])
def test_every_kind_of_layer_starts_from_rank_0_and_trains_as_in_one_process(job, make):
    options = {"offload": "all", "activation_checkpointing": True} if make is Mixed else {}
    model, opt = job.start(make, **options)
    with without_compiling():
        job.run(model, opt)
    alone = train_alone(quantized, job.size)
    assert alone.blocks[3].base.weight.isnan().any(), "no bit pattern here would show a cast"
    assert_same_state(job, model, alone)


@on_ranks(2, ["fsdp"], ["sim"])
def test_a_base_that_stays_gathered_is_sent_once(job):
    model, opt = job.start(quantized, reshard="step", accumulate=2, activation_checkpointing=True)
    with without_compiling():
        job.run(model, opt, [0, 1], 2)
        with job.counting() as counts:
            job.run(model, opt, [2], 2)
    alone = train_alone(quantized, job.size, accumulate=2)
    assert counts["collective_bytes"] == 1.5 * sum(param.nbytes for param in alone.parameters() if param.requires_grad)
    assert_same_state(job, model, alone)


@pytest.mark.slow
@on_ranks(3, ["fsdp"], ["cpu"], shard_size=[1, 3])
def test_three_ranks_split_what_they_do_not_divide_and_hand_over_to_ddp(job, shard_size):
    model, opt = job.start(quantized, adamw, shard_size=shard_size)
    job.run(model, opt, [0])
    sw.save(job.folder, model, opt)
    for step, engine in enumerate(("ddp", "fsdp"), 1):
        model, opt = job.start(quantized, adamw, engine=engine)
        sw.load(job.folder, model, opt)
        job.run(model, opt, [step])
        sw.save(job.folder, model, opt)
    assert_same_state(job, model, train_alone(quantized, job.size, adamw))


@on_ranks(2, ["fsdp"], ["sim"])
def test_only_a_share_crosses_to_the_device_and_the_backward_pass_keeps_no_more(job):
    def stack():
        return nn.Sequential(*(bnb.nn.Linear4bit(256, 256, False, compress_statistics=False) for _ in range(8)))

    whole = four_bit_bytes(job.build_alone(stack).to("cpu"))
    for make in (stack, lambda: stack().to("cpu")):
        gc.collect()
        model, before = job.build_alone(make), torch.accelerator.memory_allocated()
        with job.counting() as counts:
            model = job.prepare(model)
        assert counts["bytes_in"] == whole // 2 + 64  # the codebook
        x = torch.randn(1, 256, device=job.device, requires_grad=True)
        with without_compiling():
            loss = model(x).sum()
            assert torch.accelerator.memory_allocated() - before < 0.6 * whole
            loss.backward()
        assert x.grad.isfinite().all()
        del model, loss, x


@on_ranks(2, ["fsdp"], ["cpu"])
def test_the_loop_cannot_mistake_a_shard_for_the_weight(job):
    model = job.build(quantized)
    model, opt = job.prepare(model, torch.optim.AdamW(model.parameters()))
    job.run(model, opt, [0])
    weight, dequantize = model.head.weight, peft.utils.integrations.dequantize_module_weight
    uses = [weight.float, weight.full_tensor, lambda: weight.data.zero_(), lambda: torch.cat([torch.ones(1), weight])]
    for use in (*uses, lambda: dequantize(model.head), lambda: setattr(weight, "data", torch.zeros(3))):
        with refusal("model.head.weight is a sharded 4-bit weight", "sw.unsharded"):
            use()
    assert not weight.requires_grad and "nf4" in repr(weight)
    model.load_state_dict(model.state_dict())
    torch.manual_seed(7)
    other = quantized()
    model.load_state_dict(other.state_dict())
    assert_same_state(job, model, other, 0)
    with refusal("model.head.weight", "without its scales"):
        model.load_state_dict({"head.weight": other.head.weight}, strict=False)


def zero(layer, _inputs):
    layer.weight.data.zero_()


def replace(layer, _inputs):
    layer.weight = bnb.nn.Params4bit(torch.ones(WIDTH, WIDTH)).to("cpu")


@on_ranks(2, ["fsdp"], ["cpu"], edit=[zero, replace])
def test_an_edit_inside_the_forward_pass_is_refused(job, edit):
    model = job.prepare(job.build(quantized))
    model.blocks[0].base.register_forward_pre_hook(edit)
    with refusal("model.blocks.0.base.weight is a sharded 4-bit weight", "changed it"):
        model(**job.batch(model))


@on_ranks(2, ["fsdp"], ["cpu"])
def test_what_cannot_be_sharded_is_refused_by_name(job):
    with refusal("model.blocks.0.base.weight is quantized", "engine='fsdp'"):
        job.prepare(job.build(quantized), engine="deepspeed", zero_stage=3)
    model = job.build(quantized)
    model.blocks[1].base.requires_grad_(True)
    with refusal("model.blocks.1.base.weight", "freeze it"):
        job.prepare(model)
    with refusal("the format of model.weight is nf4", "and fp4"):
        job.prepare(bnb.nn.Linear4bit(64, 64, quant_type="fp4" if job.rank else "nf4"))
    layer = bnb.nn.Linear4bit(64, 64).to("cpu").eval()
    if layer.support_avx512bf16_for_cpu:
        layer(torch.ones(1, 64))
        with refusal("repacked by an evaluation on the CPU before prepare()"):
            job.prepare(layer)


@on_ranks(2, ["fsdp"], ["cpu"])
def test_layers_on_the_meta_device_are_quantized_from_a_dense_file(job):
    from safetensors.torch import save_file

    file = job.folder / f"dense-{job.rank}.safetensors"
    save_file({key: value.detach() for key, value in job.build_alone(Mixed).state_dict().items()}, file)
    with torch.device("meta"):
        model = Mixed()
    assert_same_state(job, job.prepare(model, weights=file), job.build_alone(quantized), 0)


class Unblocked(nn.Module):
    is_loaded_in_4bit = True  # by which peft knows that it is quantized

    def __init__(self):
        super().__init__()
        self.layer = bnb.nn.Linear4bit(64, 8).to("cpu")

    def forward(self, x):
        return self.layer(x).square().mean()


def dora():
    config = peft.LoraConfig(r=2, target_modules=["layer"], use_dora=True, init_lora_weights=False, bias="all")
    model = peft.get_peft_model(Unblocked(), config)
    model.batch = lambda generator: {"x": torch.randn(3, 64, generator=generator)}
    return model


@on_ranks(2, ["fsdp"], ["cpu"])
def test_dora_reads_the_weight_in_the_forward_and_outside_it(job):
    def loss(model, batch):
        return model.layer(batch["x"]).mean() + model(**batch) + model(**batch)

    job.assert_trains_as_alone(dora, loss=loss)


def pretrained(job):
    return saved(job, job.build_alone(lambda: real.llama(hidden_size=64, attention_bias=True)), "base")


def saved(job, model, name):
    with sw.world().main_first():
        if job.rank == 0:
            model.save_pretrained(job.folder / name)
    return job.folder / name


@on_ranks(2, ["fsdp"], ["cpu"])
def test_a_pretrained_model_with_dora_trains_generates_resumes_and_exports(job):
    base = functools.partial(real.four_bit_llama, pretrained(job), quant_type="nf4", use_double_quant=True)

    def make():
        return real.lora_of(peft.prepare_model_for_kbit_training(base()), use_dora=True)

    model, opt = job.start(make)
    job.run(model, opt, [0])
    sw.save(job.folder / "run", model, opt)
    model, opt = job.start(make)
    sw.load(job.folder / "run", model, opt)
    job.run(model, opt, [1])
    prompt = {"input_ids": torch.tensor([[5, 6, 7]]), "max_new_tokens": 3, "do_sample": False}
    with torch.inference_mode():
        tokens = model.eval().generate(**prompt)
    job.run(model.train(), opt, [2])
    assert torch.equal(tokens, exact_inference(train_alone(make, job.size, steps=2)).eval().generate(**prompt))
    alone = train_alone(make, job.size)
    assert_same_state(job, model, alone)
    sw.export(model, job.folder / "adapter")
    assert_close(peft.PeftModel.from_pretrained(base(), job.folder / "adapter").state_dict(), alone.state_dict())


@pytest.mark.filterwarnings("ignore:Merge lora module")
@on_ranks(2, ["fsdp"], ["cpu"], where=["on the shards", "on rank 0, unsharded"])
def test_an_adapter_is_merged_into_the_base_which_is_then_saved(job, where):
    base = functools.partial(real.four_bit_llama, pretrained(job), torch.bfloat16, use_double_quant=True)

    def make():
        return real.lora_of(base())

    model, alone = job.prepare(job.build(make)), exact_inference(job.build_alone(make).merge_and_unload())
    if where == "on the shards":
        sw.export(model.merge_and_unload(), job.folder / "merged")
    else:
        with sw.unsharded(model):
            if job.rank == 0:
                model.merge_and_unload().save_pretrained(job.folder / "merged")
    assert_same_state(job, model.get_base_model(), alone, 0)
    assert_same_state(job, real.four_bit_llama(job.folder / "merged", torch.bfloat16), alone, 0)
    tokens = torch.tensor([[5, 6, 7]])
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):  # which `prepare` chose for the fp32 adapters
        expected = alone(tokens).logits
        assert not torch.equal(expected, base()(tokens).logits)
        assert torch.equal(model(tokens).logits, expected)


@pytest.mark.filterwarnings("ignore:Merge lora module")
@on_ranks(2, ["fsdp"], ["cpu"], first=["fsdp", "ddp"])
def test_a_checkpoint_holds_the_weights_that_a_merge_has_changed(job, first):
    base = functools.partial(real.four_bit_llama, pretrained(job), torch.bfloat16, quant_type="fp4")
    model = job.prepare(job.build(lambda: real.lora_of(base())), engine=first)
    alone = job.build_alone(lambda: real.lora_of(base()))
    with sw.unsharded(model):
        pass
    sw.save(job.folder / "built", model)
    model, alone = model.merge_and_unload(), alone.merge_and_unload()
    for engine in ("fsdp", "ddp", "fsdp"):
        sw.save(job.folder / "merged", model)
        model = job.prepare(base(), engine=engine)
        sw.load(job.folder / "merged", model)
        assert_same_state(job, model, alone, 0)
    for name, count in (("built", 0), ("merged", 4)):
        manifest = json.loads((job.folder / name / "shardwright.json").read_text())
        assert len(manifest["content"]["model"][0]["four_bit"]) == count
    with refusal("q_proj.weight as a 4-bit weight (fp4"):
        sw.load(job.folder / "merged", job.prepare(base(quant_type="nf4")))


@on_ranks(2, ["fsdp"], ["cpu"])
def test_peft_adapts_a_base_that_is_prepared_already(job):
    base, tokens = functools.partial(real.four_bit_llama, pretrained(job), quant_type="nf4"), torch.tensor([[5, 6, 7]])
    alone = job.build_alone(lambda: real.lora_of(base()))
    model = peft.PeftModel.from_pretrained(job.prepare(base()), saved(job, alone, "adapter"))
    assert_close({"logits": model(tokens).logits}, {"logits": alone(tokens).logits})


@on_ranks(2, ["fsdp"], ["sim"])
def test_inside_unsharded_a_weight_is_ordinary_and_must_stay_quantized(job):
    model, alone = job.prepare(job.build(quantized)), job.build_alone(quantized)
    with sw.unsharded(model, device="cpu"):
        assert type(model.head.weight) is bnb.nn.Params4bit
        for each in (model, alone):
            each.blocks[2].base.weight.quant_state.absmax.mul_(2)
    with refusal("model.head.weight was dequantized", "It was undone"), sw.unsharded(model):
        model.head.weight = nn.Parameter(torch.ones(8, WIDTH), requires_grad=False)
    assert_same_state(job, model, alone, 0)


@on_ranks(2, ["fsdp", "ddp"], ["cpu"])
def test_a_prequantized_checkpoint_trains_in_bf16_and_its_biases_keep_their_dtype(job):
    half = torch.bfloat16
    folder = saved(job, real.four_bit_llama(pretrained(job), half, quant_storage=half, compute_dtype=half), "packed")

    def make():
        base = real.four_bit_llama(folder, half)
        return real.lora_of(peft.prepare_model_for_kbit_training(base, use_gradient_checkpointing=False))

    model, opt = job.start(make, precision="bf16")
    job.run(model, opt)
    start, ours = job.build_alone(make).state_dict(), sw.world().control.broadcast(sw.state_dict(model))
    alone = train_alone(make, job.size, autocast=half)
    adapters = {key: value for key, value in alone.state_dict().items() if "lora_" in key}
    assert max((value - start[key]).abs().max() for key, value in adapters.items()) > 1e-2
    assert_close({key: ours[key] for key in adapters}, adapters, 1e-3)
    assert {value.dtype for key, value in ours.items() if key.endswith("bias")} == {torch.float32}
