import json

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
