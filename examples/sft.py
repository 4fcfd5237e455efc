"""Supervised fine-tuning of a LoRA adapter with TRL's `SFTTrainer`, on any engine.

    shardwright launch --engine fsdp examples/sft.py

The data are questions about Python, with answers from its own help. Run it again to resume, on any number of ranks.
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from peft import LoraConfig
from progress import Progress
from transformers import PrinterCallback, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint
from trl import SFTConfig, SFTTrainer

import shardwright as sw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--out", default="runs/sft")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--save-every", type=int, default=10)
parser.add_argument("--length", type=int, default=128, help="tokens in one sample, at most")
parser.add_argument("--batch", type=int, default=8, help="samples in one step, on all ranks together")
args = parser.parse_args()
here = sw.world()
if args.batch % here.size:
    parser.error(f"--batch {args.batch} does not divide among {here.size} ranks")


class CountingTrainer(SFTTrainer):
    def training_step(self, model, inputs, *rest, **named):
        self.progress.count(inputs["attention_mask"].sum())
        self.last_loss = super().training_step(model, inputs, *rest, **named)
        return self.last_loss


class Report(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        trainer.progress = Progress(state.global_step, state.max_steps, predicted)

    def on_step_end(self, args, state, control, **_):
        trainer.progress.step(trainer.last_loss)
        if control.should_evaluate or control.should_save:
            trainer.progress.pause()

    def on_evaluate(self, args, state, control, metrics, **_):
        if state.is_world_process_zero:
            print(f"step {state.global_step}: held-out loss {metrics['eval_loss']:.4f}")


rows = [
    {"prompt": f"Q: Explain {subject} in Python.\nA:", "completion": " " + " ".join(text.split()[:100])}
    for subject, text in sorted(topics.items())
]
config = SFTConfig(
    args.out,
    max_steps=args.steps,
    max_length=args.length,
    per_device_train_batch_size=args.batch // here.size,
    learning_rate=1e-3,
    lr_scheduler_type="constant",
    use_cpu=here.device.type == "cpu",
    bf16=here.device.type != "cpu",
    eval_strategy="steps",
    eval_steps=args.save_every,
    eval_on_start=True,
    save_steps=args.save_every,
    save_total_limit=1,
    disable_tqdm=True,
)
longest = torch.zeros(config.per_device_train_batch_size, args.length, dtype=torch.int64)
example = {"input_ids": longest, "labels": longest, "use_cache": False, "fused_lm_head": True}  # as TRL calls the model
trainer = sw.trainer(CountingTrainer, example=example)(
    args.model,
    config,
    train_dataset=Dataset.from_list(rows[7:]),
    eval_dataset=Dataset.from_list(rows[:7]),
    peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    callbacks=[Report],
)
options = {"precision": "bf16" if config.bf16 else "fp32", "activation_checkpointing": config.gradient_checkpointing}
plan = sw.explain(trainer.model, example=example, **options)
if plan.to_dict()["engine"] == "fsdp":  # a trainer with its own loss keeps no weights gathered
    plan = sw.explain(trainer.model, example=example, reshard="forward", **options)
predicted = plan.memory.peak
trainer.remove_callback(PrinterCallback)
trainer.train(get_last_checkpoint(args.out) if os.path.isdir(args.out) else None)
trainer.progress.finish()
trainer.save_model(f"{args.out}/adapter")
