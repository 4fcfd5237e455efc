"""Teaches a language model to describe pictures, as LLaVA's first stage does: only the projector trains.

    shardwright launch --engine fsdp examples/captioner.py

The fp16 vision tower is hidden in a list and the projector is added after loading. Run it again to resume.
"""

import argparse

import torch
from progress import Progress
from torch import nn
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import shardwright as sw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", default="runs/captioner")
parser.add_argument("--steps", type=int, default=60)
args = parser.parse_args()
COLOURS = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1), "yellow": (1, 1, 0)}


def picture(number):
    """A coloured box on grey, and its caption."""
    colour = list(COLOURS)[number % len(COLOURS)]
    top, left = torch.randint(24, (2,), generator=torch.Generator().manual_seed(number))
    pixels = torch.zeros(3, 56, 56)
    pixels[:, top : top + 32, left : left + 32] = torch.tensor(COLOURS[colour])[:, None, None] * 4 - 2
    return pixels, torch.tensor(tokenizer(f" A {colour} box.").input_ids)


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.language_model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").requires_grad_(False)
        self.vision_tower = [
            AutoModel.from_pretrained("facebook/dinov2-small", dtype=torch.float16).requires_grad_(False)
        ]

    def forward(self, pixels, caption):
        """One loss for each picture."""
        seen = self.projector(self.vision_tower[0](pixels).last_hidden_state)
        words = self.language_model.get_input_embeddings()(caption[:, :-1])
        logits = self.language_model(inputs_embeds=torch.cat([seen, words], 1)).logits[:, -caption.shape[1] :]
        return nn.functional.cross_entropy(logits.mT, caption, reduction="none").mean(1)


here = sw.world()
say = print if here.is_main else lambda *_: None
sw.seed(0)
with here.main_first():
    tokenizer, model = AutoTokenizer.from_pretrained("distilbert/distilgpt2"), Captioner()
model.projector = nn.Linear(model.vision_tower[0].config.hidden_size, model.language_model.config.hidden_size)
train = DataLoader([picture(number) for number in range(10, 266)], 4, shuffle=True)
held_out = DataLoader([picture(number) for number in range(10)], 4)
opt = torch.optim.AdamW(model.projector.parameters(), lr=1e-3)

example = train.collate_fn(train.dataset[: train.batch_size])
predicted = sw.explain(model, opt, example=example).memory.peak
model, opt, train, held_out = sw.prepare(model, opt, train, held_out, example=example)


@torch.no_grad()
def evaluate():
    losses = torch.cat([sw.gather(model(*batch), loader=held_out) for batch in held_out])
    say(f"step {opt.steps}: held-out loss {losses.mean():.4f}")


sw.load(args.out, model, opt, train, missing_ok=True)
evaluate()
progress = Progress(opt.steps, args.steps, predicted)
while opt.steps < args.steps:
    for pixels, caption in train:
        progress.count(caption.numel())
        loss = model(pixels, caption).mean()
        loss.backward()
        opt.step()
        opt.zero_grad()
        progress.step(loss)
        if opt.steps % 20 == 0 or opt.steps == args.steps:
            progress.pause()
            sw.save(f"{args.out}/step-{opt.steps}", model, opt, train, keep=1, trainable_only=True)
            evaluate()
        if opt.steps == args.steps:
            break
progress.finish()
sw.export(model, f"{args.out}/tuned")
