"""Real architectures, built small from their configs, without dropout."""

import pytest
import torch


def _with_batch(model, make):
    """Set on the instance, so that the model keeps the class that its library gave it."""
    model.batch = make
    return model


def tokens(generator, names=("input_ids", "labels")):
    return dict.fromkeys(names, torch.randint(3, 50, (2, 7), generator=generator))


def _build(kind, **settings):
    transformers = pytest.importorskip("transformers")
    model = getattr(transformers, kind)
    return model(model.config_class(**settings))


SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SMALL, "vocab_size": 51, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
VISION = {**SMALL, "image_size": 8, "patch_size": 4}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def llama(**settings):
    return _with_batch(_build("LlamaForCausalLM", **{**TEXT, "tie_word_embeddings": True, **settings}), tokens)


def gpt2():
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": 51, "n_positions": 32}
    return _with_batch(_build("GPT2LMHeadModel", **sizes, **dropout, bos_token_id=1, eos_token_id=2), tokens)


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "vocab_size": 51}
    return _with_batch(
        _build("T5ForConditionalGeneration", **sizes, dropout_rate=0.0, decoder_start_token_id=0), tokens
    )


def bert():
    return _with_batch(_build("BertForMaskedLM", **TEXT, **NO_DROPOUT), tokens)


def images(generator):
    return {"pixel_values": torch.randn(2, 3, 8, 8, generator=generator)}


def vit():
    model = _build("ViTForImageClassification", **VISION, **NO_DROPOUT)
    return _with_batch(model, lambda generator: {**images(generator), "labels": torch.tensor([0, 1])})


def clip():
    model = _build("CLIPModel", text_config=TEXT, vision_config=VISION, projection_dim=8)
    return _with_batch(model, lambda g: {**images(g), **tokens(g, ["input_ids"]), "return_loss": True})


def mixtral(**settings):
    model = _build("MixtralForCausalLM", **TEXT, num_key_value_heads=2, num_local_experts=4, **settings)
    return _with_batch(model, tokens)


def eager_mixtral():
    return mixtral(experts_implementation="eager")


def unet():
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=(4, 8),
        layers_per_block=1,
        norm_num_groups=2,
        attention_head_dim=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    return _with_batch(model, lambda g: {"sample": images(g)["pixel_values"], "timestep": torch.tensor([3, 500])})


def loss_of_any(model, batch):
    output = model(**batch)
    return output.sample.square().mean() if "sample" in batch else output.loss


def lora_of(base, **settings):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **{"init_lora_weights": False, **settings})
    return _with_batch(peft.get_peft_model(base, config), tokens)


def lora():
    return lora_of(llama())


def lora_on_bf16():
    return lora_of(llama().bfloat16())


def four_bit_llama(folder, dtype=torch.float32, **settings):
    """Loads the model in `folder` as a QLoRA script does. `settings` are the `bnb_4bit_` ones, without that prefix."""
    transformers, _ = pytest.importorskip("transformers"), pytest.importorskip("bitsandbytes")
    named = {f"bnb_4bit_{name}": value for name, value in settings.items()}
    config = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True, **named)} if named else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map="cpu", **config)
    return _with_batch(model.train(), tokens)


def galore(model):
    galore_torch = pytest.importorskip("galore_torch")
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    low_rank = {"rank": 2, "update_proj_gap": 100, "scale": 1.0, "proj_type": "std"}
    matrices = [weight for weight in weights if weight.dim() == 2 and min(weight.shape) > 2]
    others = [weight for weight in weights if all(weight is not matrix for matrix in matrices)]
    return galore_torch.GaLoreAdamW(
        [{"params": others}, {"params": matrices, **low_rank}], 0.01, eps=1e-3, no_deprecation_warning=True
    )


ARCHITECTURES = [llama, gpt2, t5, bert, vit, clip, eager_mixtral, lora]
