import json

import pytest

import shardwright as sw
from shardwright.cli import main
from zoo import real

bnb = pytest.importorskip("bitsandbytes")
pytest.importorskip("peft")

LLAMA_70B = {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 32000, "torch_dtype": "bfloat16"}
TWO_CARDS = ["--world-size", "2", "--device-memory", "24", "--precision", "bf16"]


def explained(folder, capsys, config, *flags):
    (folder / "config.json").write_text(json.dumps(config))
    status = main(["explain", str(folder), *TWO_CARDS, *flags])
    captured = capsys.readouterr()
    return captured.err if status else captured.out


def test_70b_with_lora_fits_on_two_24_gib_cards(tmp_path, capsys):
    stored = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_use_double_quant": True}
    flags = ("--lora-rank", "8", "--lora-targets", "q_proj", "--json")
    plan = json.loads(explained(tmp_path, capsys, {**LLAMA_70B, "quantization_config": stored}, *flags))
    linear, adapters = 80 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672), 80 * 8 * 2 * 8192
    dense = 2 * 32000 * 8192 + 161 * 8192
    assert (plan["engine"], plan["fits"], plan["four_bit"]["parameters"]) == ("fsdp", True, linear)
    assert (plan["parameters"], plan["trained_parameters"]) == (linear + dense + adapters, adapters)
    assert plan["memory"]["total"] == pytest.approx((linear * (1 / 2 + 1 / 64) + 2 * dense + 16 * adapters) / 2, 1e-3)


def test_the_report_says_what_is_left_or_why_it_does_not_fit(tmp_path, capsys):
    small, flags = {**LLAMA_70B, "num_hidden_layers": 2}, ("--quantize", "nf4", "--lora-rank", "8", "--engine", "fsdp")
    assert "for activations" in explained(tmp_path, capsys, small, *flags)
    wide = {**small, "vocab_size": 400_000}
    assert "Name large embeddings and heads in blocks=" in explained(tmp_path, capsys, wide, *flags)
    blocks = ("--blocks", "LlamaDecoderLayer,*.embed_tokens,*.lm_head")
    assert "for activations" in explained(tmp_path, capsys, wide, *flags, *blocks)
    assert "Add --quantize nf4" in explained(tmp_path, capsys, small, "--double-quant")
    assert "Check --lora-targets" in explained(tmp_path, capsys, small, *flags, "--lora-targets", "nothing")


@pytest.mark.parametrize("nested", [False, True])
def test_a_waiting_weight_counts_as_the_bytes_that_it_will_have(nested):
    model = real.llama()
    model.lm_head = bnb.nn.Linear4bit(256, 128, bias=False, compress_statistics=nested)
    waiting = sw.explain(model, world_size=2, engine="fsdp").to_dict()
    assert model.lm_head.weight.quant_state is None
    quantized = sw.explain(model.to("cpu"), world_size=2, engine="fsdp").to_dict()
    assert waiting == quantized
    weight = model.lm_head.weight
    assert 0 <= waiting["four_bit"]["bytes"] - weight.nbytes - weight.quant_state.absmax.nbytes <= 32
