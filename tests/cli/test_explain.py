import json

import pytest

from harness.programs import shardwright
from shardwright.cli import main

LLAMA_70B = {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256, "torch_dtype": "bfloat16"}


def test_a_70b_config_is_planned_for_64_ranks(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    assert main(["explain", str(tmp_path / "config.json"), "--world-size", "64", "--precision", "bf16", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["engine"], plan["parameters"], len(plan["blocks"])) == ("fsdp", 70_553_706_496, 80)
    assert abs(plan["memory"]["total"] / (plan["parameters"] * 16 / 64) - 1) < 0.001


def test_a_functions_model_is_shown_on_every_engine():
    text = shardwright("explain", "zoo.plain:Captioner", "--world-size", 2).stdout
    for phrase in ("registered  model.vision_tower[0]", "activations are not included", "deepspeed stage 3", "█"):
        assert phrase in text


def test_a_wrong_name_gets_one_clear_error(capsys):
    assert main(["explain", "zoo.plain:Nothing"]) == 2
    assert "zoo.plain:Nothing cannot be built" in capsys.readouterr().err


def explained(tmp_path, capsys, config, *flags):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert main(["explain", str(tmp_path), "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


SMALL = LLAMA_70B | {"num_hidden_layers": 4, "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8}


def test_the_largest_batch_is_the_last_that_fits_with_room_to_spare(tmp_path, capsys):
    def plan(size):
        flags = "--world-size", "4", "--engine", "fsdp", "--reshard", "forward", "--precision", "bf16"
        return explained(tmp_path, capsys, SMALL, "--batch", f"{size}x1024", *flags)

    def spare(found):
        return found["device_memory"] - 1.1 * found["memory"]["peak"] - found["forecast"]["outputs"]

    first = plan(2)
    largest = first["forecast"]["largest_batches"]["fsdp"]
    assert spare(plan(largest)) > 0 > spare(plan(largest + 1))
    assert first["registered"] == [] and first["forecast"]["estimates"] == []


def test_lora_on_a_4_bit_base_keeps_no_dense_weights(tmp_path, capsys):
    pytest.importorskip("bitsandbytes")
    flags = "--batch", "1x8", "--lora", "16", "--activation-checkpointing", "auto"
    dense, packed = (explained(tmp_path, capsys, SMALL, *flags, *more) for more in ([], ["--4bit"]))
    saved = 2 * packed["four_bit"]["parameters"] - packed["four_bit"]["bytes"]
    assert dense["memory"]["peak"] - packed["memory"]["peak"] == pytest.approx(saved, rel=0.2)


TWO_LEVELS = {"block_out_channels": [32, 64], "sample_size": 16, "cross_attention_dim": 32}
TWO_LEVELS |= {"down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"], "layers_per_block": 1}
TWO_LEVELS |= {"up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"]}
OTHERS = {
    "unet": ({"_class_name": "UNet2DConditionModel", **TWO_LEVELS}, "2"),
    "flux": ({"_class_name": "FluxTransformer2DModel", "num_layers": 2, "num_single_layers": 2}, "2x32x32"),
    "dit": ({"_class_name": "DiTTransformer2DModel", "num_layers": 2}, "2"),
    "pixart": ({"_class_name": "PixArtTransformer2DModel", "num_layers": 2, "caption_channels": 64}, "2"),
    "vit": ({"model_type": "vit", "architectures": ["ViTForImageClassification"], "num_hidden_layers": 2}, "2"),
    "bert": (
        {"model_type": "bert", "architectures": ["BertForSequenceClassification"], "num_hidden_layers": 2},
        "2x64",
    ),
    "t5": ({"model_type": "t5", "architectures": ["T5ForConditionalGeneration"], "decoder_start_token_id": 0}, "2x64"),
}


@pytest.mark.parametrize("kind", OTHERS)
def test_other_kinds_of_model_get_a_batch_from_their_config(tmp_path, capsys, kind):
    config, batch = OTHERS[kind]
    pytest.importorskip("diffusers" if "_class_name" in config else "transformers")
    plan = explained(tmp_path, capsys, config, "--batch", batch)
    assert plan["memory"]["activations"] > 0 and plan["forecast"]["largest_batches"]["single"] > 2
    assert bool(plan["forecast"]["estimates"]) == ("_class_name" in config)  # only those return no loss


def test_a_function_may_return_its_example(capsys):
    assert main(["explain", "zoo.sized:stack", "--batch", "4096", "--device-memory", "0.02"]) == 0
    text = capsys.readouterr().out
    assert "largest batch" in text and "does not fit" in text and "It would fit with" in text


@pytest.mark.parametrize("batch", ["0x8", "2 4096", "x", "4"])
def test_a_wrong_batch_gets_one_clear_error(tmp_path, capsys, batch):
    (tmp_path / "config.json").write_text(json.dumps(SMALL))
    assert main(["explain", str(tmp_path), "--batch", batch]) == 2
    assert "--batch" in capsys.readouterr().err
