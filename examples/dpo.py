"""Direct preference optimization of a LoRA adapter against a frozen reference, under DeepSpeed ZeRO-3.

    shardwright launch examples/dpo.py

The made-up preference is for a polite answer over a curt one. Run it again to resume.
"""

import argparse
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from progress import Progress
from torch.nn import functional as F
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwright as sw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--out", default="runs/dpo")
parser.add_argument("--steps", type=int, default=40)
args = parser.parse_args()
ANSWERS = ("Gladly, here is how {} works.", "Go and look up {} yourself.")  # chosen, rejected


def collate(subjects):
    texts = [f"Q: Explain {subject}.\nA: {answer.format(subject)}" for answer in ANSWERS for subject in subjects]
    return tokenizer(texts, padding=True, return_tensors="pt")


def preference(model, batch):
    """How much more likely each chosen text is than its rejected one. Their common prompt cancels."""
    surprise = F.cross_entropy(model(**batch).logits[:, :-1].mT, batch.input_ids[:, 1:], reduction="none")
    chosen, rejected = (surprise * batch.attention_mask[:, 1:]).sum(1).chunk(2)
    return rejected - chosen


def losses(batch):
    with torch.no_grad():
        before = preference(reference, batch)
    return -F.logsigmoid(0.1 * (preference(policy, batch) - before))


here = sw.world()
say = print if here.is_main else lambda *_: None
sw.seed(0)
with here.main_first():
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="right")
    policy, reference = (AutoModelForCausalLM.from_pretrained(args.model).requires_grad_(False) for _ in range(2))
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
policy = get_peft_model(policy, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")).eval()
subjects = sorted(topics)
train = DataLoader(subjects[7:], 2, shuffle=True, collate_fn=collate)
held_out = DataLoader(subjects[:7], 2, collate_fn=collate)
opt = torch.optim.AdamW([weight for weight in policy.parameters() if weight.requires_grad], lr=5e-4)

# An example is for one model, so the reference goes first. It adds only its weights to the policy's peak.
zero = {"engine": "deepspeed", "zero_stage": 3}
predicted = sw.explain(reference, **zero).memory.weights
reference = sw.prepare(reference, **zero)
options = {**zero, "max_grad_norm": 1, "example": collate(sorted(subjects, key=len)[-2:])}
predicted += sw.explain(policy, opt, **options).memory.peak
policy, opt, train, held_out = sw.prepare(policy, opt, train, held_out, **options)


@torch.no_grad()
def evaluate():
    everyone = torch.cat([sw.gather(losses(batch), loader=held_out) for batch in held_out])
    say(f"step {opt.steps}: held-out loss {everyone.mean():.4f}")


sw.load(args.out, policy, opt, train, missing_ok=True)
evaluate()
progress = Progress(opt.steps, args.steps, predicted)
while opt.steps < args.steps:
    for batch in train:
        progress.count(batch.attention_mask.sum())
        loss = losses(batch).mean()
        loss.backward()
        opt.step()
        opt.zero_grad()
        progress.step(loss)
        if opt.steps % 10 == 0 or opt.steps == args.steps:
            progress.pause()
            sw.save(f"{args.out}/step-{opt.steps}", policy, opt, train, keep=1, trainable_only=True)
            evaluate()
        if opt.steps == args.steps:
            break
progress.finish()
sw.export(policy, f"{args.out}/adapter")
