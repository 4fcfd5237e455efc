"""Fine-tunes with GaLore under fairscale, which gives the optimizer whole matrices.

    shardwright launch --max-restarts 3 examples/galore.py

Kill a rank, or the whole job, at any moment: the next start goes on from the last save, projectors included.
"""

import argparse
from pydoc_data.topics import topics

import torch
from galore_torch import GaLoreAdamW
from progress import Progress
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwright as sw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--out", default="runs/galore")
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--save-every", type=int, default=10)
args = parser.parse_args()

here = sw.world()
say = print if here.is_main else lambda *_, **__: None
sw.seed(0)
with here.main_first():
    tokenizer, model = AutoTokenizer.from_pretrained(args.model), AutoModelForCausalLM.from_pretrained(args.model)
tokens = torch.tensor(tokenizer(" ".join(" ".join(topics.values()).split()), verbose=False).input_ids)
rows = tokens[: len(tokens) // 64 * 64].view(-1, 64)
train, held_out = DataLoader(rows[7:], 2, shuffle=True), DataLoader(rows[:7], 2)
for embedding in (model.get_input_embeddings(), model.get_output_embeddings()):
    embedding.requires_grad_(False)
weights = [weight for weight in model.parameters() if weight.requires_grad]
low_rank = {"rank": 32, "update_proj_gap": 50, "scale": 0.25, "proj_type": "std"}
groups = [
    {"params": [w for w in weights if w.dim() == 2], **low_rank},
    {"params": [w for w in weights if w.dim() != 2]},
]
opt = GaLoreAdamW(groups, lr=1e-3, no_deprecation_warning=True)

options = {"engine": "fairscale", "example": {"input_ids": rows[:2], "labels": rows[:2]}}
predicted = sw.explain(model, opt, **options).memory.peak
model, opt, train, held_out = sw.prepare(model, opt, train, held_out, **options)


@torch.no_grad()
def evaluate():
    model.eval()
    losses = []
    for batch in held_out:
        each = torch.nn.functional.cross_entropy(model(batch).logits[:, :-1].mT, batch[:, 1:], reduction="none")
        losses.append(sw.gather(each.mean(1), loader=held_out))
    say(f"step {opt.steps}: held-out loss {torch.cat(losses).mean():.4f}", flush=True)
    model.train()


sw.load(args.out, model, opt, train, missing_ok=True)
evaluate()
progress = Progress(opt.steps, args.steps, predicted)
while opt.steps < args.steps:
    for batch in train:
        progress.count(batch.numel())
        loss = model(batch, labels=batch).loss
        loss.backward()
        opt.step()
        opt.zero_grad()
        progress.step(loss)
        if opt.steps % args.save_every == 0 or opt.steps == args.steps:
            progress.pause()
            sw.save(f"{args.out}/step-{opt.steps}", model, opt, train, keep=1, trainable_only=True)
            evaluate()
        if opt.steps == args.steps:
            break
progress.finish()
sw.export(model, f"{args.out}/tuned")
