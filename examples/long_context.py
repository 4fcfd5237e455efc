"""Fine-tunes a language model on long packed documents, with each sequence split between two ranks.

    shardwright launch --nproc 2 examples/long_context.py --data books/ --length 8192
    python examples/long_context.py --data books/ --length 8192 --context-parallel 1  # the same weights

The data is a folder with a UTF-8 text file for each document. Run it again to resume, on any number of ranks.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from progress import Progress
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import shardwright as sw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--data", type=Path, help="default: the chapters of Python's reference manual")
parser.add_argument("--out", default="runs/long-context")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--length", type=int, default=4096, help="tokens a sequence, at most")
parser.add_argument("--held-out", type=int, default=1, help="sequences")
parser.add_argument("--context-parallel", type=int, default=2, help="ranks that split a sequence")
parser.add_argument("--precision", default="bf16")
args = parser.parse_args()


def documents():
    if args.data is None:
        return list(topics.values())
    return [file.read_text("utf-8-sig") for file in sorted(args.data.glob("*.txt"))]


def pack(texts):
    """Fills each sequence with whole documents, in order. One that is longer than a sequence is cut into pieces."""
    sequences = []
    for tokens in tokenizer(texts, verbose=False).input_ids:
        for piece in torch.tensor([*tokens, tokenizer.eos_token_id]).split(args.length):
            if not sequences or sum(map(len, sequences[-1])) + len(piece) > args.length:
                sequences.append([])
            sequences[-1].append(piece)
    return sequences


def collate(pieces):
    """Positions start again at each document, which is how the model knows to keep their attention apart."""
    tokens = torch.cat(pieces)[None]
    positions = torch.cat([torch.arange(len(piece)) for piece in pieces])[None]
    labels = tokens.masked_fill(positions == 0, -100)
    return {"input_ids": tokens, "position_ids": positions, "labels": labels, "use_cache": False}


here = sw.world()
say = print if here.is_main else lambda *_: None
sw.seed(0)
tokenizer = AutoTokenizer.from_pretrained(args.model)
sequences = pack(documents())
if len(sequences) <= args.held_out:
    parser.error(f"the data fills {len(sequences)} sequences, and --held-out takes {args.held_out}")
held_out = [collate(pieces) for pieces in sequences[: args.held_out]]
train = DataLoader(sequences[args.held_out :], 1, shuffle=True, collate_fn=lambda batch: collate(*batch))
with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model))
opt = torch.optim.AdamW(model.parameters(), lr=5e-5)

options = {"context_parallel": args.context_parallel, "chunked_loss": True, "activation_checkpointing": True}
options |= {"precision": args.precision, "max_grad_norm": 1, "weights": args.model}
options["example"] = collate(max(sequences, key=lambda pieces: sum(map(len, pieces))))
predicted = sw.explain(model, opt, **options).memory.peak
model, opt, train = sw.prepare(model, opt, train, **options)


@torch.no_grad()
def evaluate():
    model.eval()
    loss = sum(model(**batch).loss for batch in held_out) / len(held_out)
    say(f"step {opt.steps}: held-out loss {loss:.4f}")
    model.train()


sw.load(args.out, model, opt, train, missing_ok=True)
evaluate()
progress = Progress(opt.steps, args.steps, predicted)
while opt.steps < args.steps:
    for batch in train:  # the same whole sequence on both ranks of a pair
        progress.count(batch["input_ids"].numel())
        loss = model(**batch).loss  # of the whole sequence
        sw.backward(loss, weight=(batch["labels"] >= 0).sum())
        opt.step()
        opt.zero_grad()
        progress.step(loss)
        if opt.steps % 10 == 0 or opt.steps == args.steps:
            progress.pause()
            sw.save(f"{args.out}/step-{opt.steps}", model, opt, train, keep=1)
            evaluate()
        if opt.steps == args.steps:
            break
progress.finish()
sw.export(model, f"{args.out}/tuned")
