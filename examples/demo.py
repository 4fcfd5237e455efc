"""Fine-tunes distilgpt2 on Python's reference manual. Give it a folder, and it saves, resumes and exports there."""

import sys
from pydoc_data.topics import topics

import torch
from progress import Progress
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwright as sw

here, run = sw.world(), sys.argv[1] if len(sys.argv) > 1 else None
say = print if here.is_main else lambda *_, **__: None
sw.seed(0)
with here.main_first():
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
tokens = torch.tensor(tokenizer(" ".join(" ".join(topics.values()).split()), verbose=False).input_ids)
rows = tokens[: len(tokens) // 64 * 64].view(-1, 64)
rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
train, held_out = DataLoader(rows[12:108], 6 // here.size, shuffle=True), DataLoader(rows[:12], 2)
opt = torch.optim.AdamW(model.parameters(), lr=1e-4)

example = {"input_ids": rows[: train.batch_size], "labels": rows[: train.batch_size]}
predicted = sw.explain(model, opt, example=example, max_grad_norm=1.0).memory.peak
model, opt, train, held_out = sw.prepare(model, opt, train, held_out, example=example, max_grad_norm=1.0)


@torch.no_grad()
def report():
    losses = [sw.mean(model(batch, labels=batch).loss) for batch in held_out]
    say(f"step {opt.steps:2}/{len(train)}  held-out loss {sum(losses) / len(losses):.4f}", flush=True)


if run:
    sw.load(run, model, opt, train, missing_ok=True)
report()
progress = Progress(opt.steps, len(train), predicted, every=4)
for batch in train if train.epoch == 0 else ():
    progress.count(batch.numel())
    loss = model(batch, labels=batch).loss
    loss.backward()
    opt.step()
    opt.zero_grad()
    progress.step(loss)
    if opt.steps % 4 == 0:
        progress.pause()
        if run:
            sw.save(f"{run}/step-{opt.steps}", model, opt, train, keep=1)
        report()
progress.finish()

prompt = tokenizer('The "for" statement', return_tensors="pt")
sample = model.generate(**prompt, max_new_tokens=20, no_repeat_ngram_size=3, pad_token_id=tokenizer.eos_token_id)
say(tokenizer.decode(sample[0]))
if run:
    sw.export(model, f"{run}/tuned")
