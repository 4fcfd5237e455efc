"""A peft tuner still adapts one layer as it does in a whole model."""

import copy

import pytest
import torch
from torch import nn

from shardwright._compat.peft_layers import add_adapter, changes_base_later

peft = pytest.importorskip("peft")


def test_one_layer_is_adapted_as_in_the_whole_model():
    model = nn.Sequential(nn.Linear(6, 5))
    config = peft.LoraConfig(target_modules=["0"], rank_pattern={"0": 2}, init_lora_weights="pissa", use_dora=True)
    alone = add_adapter(copy.deepcopy(model[0]), model, "0", "default", config, None)
    torch.testing.assert_close(alone.state_dict(), peft.inject_adapter_in_model(config, model)[0].state_dict())


@pytest.mark.skipif(not hasattr(peft, "KasaConfig"), reason="this peft has no KaSA")
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_kasa_puts_off_its_change_of_the_base_on_the_meta_device(device):
    with torch.device(device):
        config = peft.LoraConfig(r=2, target_modules=["0"], kasa_config=peft.KasaConfig())
        model = peft.inject_adapter_in_model(config, nn.Sequential(nn.Linear(6, 5)))
    assert changes_base_later(model[0]) == (device == "meta")
