"""A script for the stock Trainer. Like TRL's, it builds its arguments before it imports a Trainer."""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments


def build():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=16, **sizes))


def samples():
    """Each has another number of labels, so a step's micro-batches weigh differently."""
    tokens = torch.randint(16, (16, 8), generator=torch.Generator().manual_seed(1))
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(8) <= n % 6, -100)} for n, row in enumerate(tokens)
    ]


def main(folder):
    step = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "optim": "sgd", "learning_rate": 0.5}
    saving = {"save_steps": 1, "save_total_limit": 1}
    args = TrainingArguments(folder, **step, **saving, num_train_epochs=1, train_sampling_strategy="sequential")
    ranks = args.world_size

    from transformers import Trainer

    class Mine(Trainer):
        pass

    trainer = Mine(build(), args, train_dataset=samples())
    trainer.train()
    trainer.save_model(f"{folder}/final")
    print(f"trained a {type(trainer.model).__name__} on {ranks} ranks")


if __name__ == "__main__":
    main(sys.argv[1])
