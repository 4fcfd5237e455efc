"""Fine-tunes a language model with FSDP. It is built on the meta device, so no rank ever holds all of it.

    shardwright launch examples/language_model.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data mine.jsonl

The data is a text file with a document on each line, or JSONL with a "text" field. Run it again to resume.
"""

import argparse
import json
from pathlib import Path
from pydoc_data.topics import topics

import torch
from progress import Progress
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import shardwright as sw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--data", type=Path, help="default: Python's reference manual")
parser.add_argument("--out", default="runs/language-model")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--length", type=int, default=128, help="tokens a document, at most")
parser.add_argument("--held-out", type=int, default=16, help="documents")
args = parser.parse_args()


def documents():
    if args.data is None:
        return [part for topic in topics.values() for part in topic.split("\n\n") if len(part) > 200]
    data = args.data.read_bytes()
    lines = filter(str.strip, data.decode(json.detect_encoding(data)).replace("\r", "\n").split("\n"))
    return [json.loads(line)["text"] if args.data.suffix.lower() == ".jsonl" else line for line in lines]


def collate(texts):
    batch = tokenizer(texts, padding=True, truncation=True, max_length=args.length, return_tensors="pt")
    return {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}


here = sw.world()
say = print if here.is_main else lambda *_: None
sw.seed(0)
tokenizer, texts = AutoTokenizer.from_pretrained(args.model, padding_side="right"), documents()
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
split = min(args.held_out, len(texts) // 2)
train = DataLoader(texts[split:], 2, shuffle=True, collate_fn=collate)
held_out = DataLoader(texts[:split], 2, collate_fn=collate)
with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model))
opt = torch.optim.AdamW(model.parameters(), lr=5e-5)

options = {"engine": "fsdp", "precision": "bf16", "accumulate": 2, "max_grad_norm": 1, "activation_checkpointing": True}
options |= {"weights": args.model, "chunked_loss": True, "example": collate(sorted(texts, key=len)[-2:])}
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
        if opt.stepped:
            progress.step(loss)
            if opt.steps % 25 == 0 or opt.steps == args.steps:
                progress.pause()
                sw.save(f"{args.out}/step-{opt.steps}", model, opt, train, keep=1)
                evaluate()
            if opt.steps == args.steps:
                break
progress.finish()
sw.export(model, f"{args.out}/tuned", dtype=torch.bfloat16)
