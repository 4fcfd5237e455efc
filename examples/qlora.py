"""QLoRA with FSDP: adapters train on a 4-bit base, of which each rank's device holds only a share.

    shardwright launch --nproc 2 examples/qlora.py --model HuggingFaceTB/SmolLM2-135M-Instruct

It learns the style of Python's reference manual, and leaves the adapter and a merged model. Run it again to resume.
"""

import argparse
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from progress import Progress
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import shardwright as sw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--out", default="runs/qlora")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--lr", type=float, default=2e-4)
parser.add_argument("--length", type=int, default=128, help="tokens a document, at most")
parser.add_argument("--held-out", type=int, default=16, help="documents")
args = parser.parse_args()


def load_base():
    """The base stays on the host. prepare() sends each device its share, so no device ever needs room for all of it."""
    four_bit = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    settings = {"quantization_config": four_bit, "dtype": torch.bfloat16, "device_map": "cpu"}
    return AutoModelForCausalLM.from_pretrained(args.model, **settings)


def collate(texts):
    batch = tokenizer(texts, padding=True, truncation=True, max_length=args.length, return_tensors="pt")
    return {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}


here = sw.world()
say = print if here.is_main else lambda *_: None
sw.seed(0)
with here.main_first():
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="right")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
texts = [part for topic in topics.values() for part in topic.split("\n\n") if len(part) > 200]
train = DataLoader(texts[args.held_out :], 2, shuffle=True, collate_fn=collate)
held_out = DataLoader(texts[: args.held_out], 2, collate_fn=collate)
model = get_peft_model(load_base(), LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"))
opt = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=args.lr)

options = {"engine": "fsdp", "precision": "bf16", "max_grad_norm": 1, "activation_checkpointing": True}
options |= {"chunked_loss": True, "example": collate(sorted(texts, key=len)[-2:])}
predicted = sw.explain(model, opt, **options).memory.peak
model, opt, train, held_out = sw.prepare(model, opt, train, held_out, **options)


@torch.no_grad()
def evaluate():
    model.eval()
    totals = 0
    for batch in held_out:
        labels = batch.pop("labels")[:, 1:]
        losses = torch.nn.functional.cross_entropy(model(**batch).logits[:, :-1].mT, labels, reduction="none")
        totals += sw.gather(torch.stack([losses.sum(1), (labels >= 0).sum(1)], 1), loader=held_out).sum(0)
    say(f"step {opt.steps}: held-out loss {totals[0] / totals[1]:.4f}")
    model.train()


sw.load(args.out, model, opt, train, missing_ok=True)
evaluate()
progress = Progress(opt.steps, args.steps, predicted)
while opt.steps < args.steps:
    for batch in train:
        progress.count(batch["attention_mask"].sum())
        loss = model(**batch).loss
        sw.backward(loss, weight=(batch["labels"][:, 1:] >= 0).sum())  # every token counts alike
        opt.step()
        opt.zero_grad()
        progress.step(loss)
        if opt.steps % 25 == 0 or opt.steps == args.steps:
            progress.pause()
            sw.save(f"{args.out}/step-{opt.steps}", model, opt, train, keep=1, trainable_only=True)
            evaluate()
        if opt.steps == args.steps:
            break
progress.finish()
sw.export(model, f"{args.out}/adapter")

if here.is_main:
    # The adapter has learned to correct the 4-bit values, so it is added to those. Rounding the sum to 4 bits again
    # would lose much of it, so the merged model is in bf16.
    merged = PeftModel.from_pretrained(load_base().dequantize(), f"{args.out}/adapter", torch_device="cpu")
    merged.merge_and_unload().save_pretrained(f"{args.out}/merged")
    tokenizer.save_pretrained(f"{args.out}/merged")
