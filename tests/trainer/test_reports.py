"""The bug reports that came from users of Trainer, under FSDP and with no call to `normalize`."""

import pytest
import torch
from torch import nn

from harness import on_ranks
from harness.programs import SHARDWRIGHT, run
from zoo import plain
from zoo.trainers import Pair, causal, is_sharded

transformers = pytest.importorskip("transformers")


@on_ranks(2, ["fsdp", "ddp", "zero3"], first=["train", "evaluate"])
def test_a_hidden_fp16_tower_and_a_stray_projector(job, first):
    def make(cls, args):
        model = plain.Llava()
        if cls is transformers.Trainer:
            model.vision_tower[0].float()
        else:
            model.to(job.device).projector.cpu()
        return cls(model, args, train_dataset=plain.samples(16), eval_dataset=plain.samples(4))

    pair = Pair(job, transformers.Trainer, make, save_strategy="steps", save_steps=2, label_names=["y"])
    stock = pair.trained_stock()
    for checkpoint in (None, str(job.folder / "ours/checkpoint-2"), str(job.folder / "stock-0/checkpoint-2")):
        ours = pair.ours()
        if first == "evaluate":
            ours.evaluate()
        ours.train(checkpoint)
        pair.assert_same(ours, stock)
    assert is_sharded(ours.model.vision_tower[0]) == (job.shards_weights and job.size > 1)


@on_ranks(2, ["fsdp", "ddp", "fairscale2"], whose=["ours", "stock-0"])
def test_resuming_galore(job, whose):
    pytest.importorskip("galore_torch")
    galore = {"optim": "galore_adamw", "optim_target_modules": ["mlp"], "optim_args": "rank=2"}
    pair = causal(job, **galore, learning_rate=0.01, adam_epsilon=1e-3, save_strategy="steps", save_steps=2)
    stock = pair.trained_stock()
    pair.ours().train()
    resumed = pair.ours("resumed")
    resumed.train(str(job.folder / whose / "checkpoint-2"))
    pair.assert_same(resumed, stock, tolerance=1e-4)


DPO_WITH_LORA = """
import sys
import shardwright as sw
import peft, torch, trl
from zoo import real, trainers

args = trainers.arguments(sys.argv[1], 2, trl.DPOConfig, bf16=False, max_steps=2)
data, lora = trainers.dataset(8, "prompt", "chosen", "rejected"), peft.LoraConfig(r=2, target_modules=["q_proj"])
trainer = sw.trainer(trl.DPOTrainer, engine="fsdp")(
    real.llama(), args=args, train_dataset=data, processing_class=trainers.tokenizer(), peft_config=lora
)
trainer.train()
trainer.save_model()
assert trainers.is_sharded(trainer.model)
"""


@pytest.mark.slow
def test_dpo_with_lora_beside_a_vendor_plugin_without_its_hardware(broken_habana, tmp_path):
    pytest.importorskip("trl")
    (script := tmp_path / "dpo.py").write_text(DPO_WITH_LORA)
    run(*SHARDWRIGHT, "launch", "--nproc", 2, script, tmp_path, env=broken_habana)
    weights = pytest.importorskip("safetensors.torch").load_file(tmp_path / "adapter_model.safetensors")
    assert all(torch.count_nonzero(value) for value in weights.values())  # half of them start at zero


class Forgetful(plain.Llava):
    def __init__(self, container=list):
        super().__init__()
        self.vision_tower[0].float()
        self.extra = container([nn.Linear(6, 6)])

    def features(self, x):
        return super().features(self.extra[0](x))


@on_ranks(2, ["fsdp", "ddp", "zero3"], first=["train", "evaluate"])
def test_layers_that_were_hidden_by_mistake_train_when_asked_to(job, first):
    def make(cls, args):
        model = Forgetful(nn.ModuleList if cls is transformers.Trainer else list)
        return cls(model, args, train_dataset=plain.samples(16), eval_dataset=plain.samples(4))

    pair = Pair(job, transformers.Trainer, make, label_names=["y"], max_grad_norm=0.1)
    stock, ours = pair.trained_stock(), pair.ours(options={"hidden": {"extra": "train"}})
    if first == "evaluate":
        ours.evaluate()
    ours.train()
    pair.assert_same(ours, stock)
