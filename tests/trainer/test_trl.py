"""TRL's trainers end with the weights and logs of the stock classes, and their frozen models are sharded too."""

import importlib.util

import pytest
import torch

import shardwright as sw
from harness import assert_close, on_ranks
from zoo import real
from zoo.trainers import Pair, dataset, is_sharded, logged, tokenizer

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("trl"), reason="trl is not installed")
ENGINES = ["ddp", "fsdp", "zero2", "zero3"]
IN_FP32 = {"bf16": False, "eval_strategy": "steps", "eval_steps": 2}


def lora():
    import peft

    return peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)


def scorer():
    import transformers

    return transformers.LlamaForSequenceClassification(transformers.LlamaConfig(**real.TEXT, num_labels=1))


@on_ranks(2, ENGINES, adapted=[False, True])
def test_sft(job, adapted):
    import trl

    def make(cls, args):
        data = {"train_dataset": dataset(16, "text"), "eval_dataset": dataset(7, "text")}
        return cls(real.llama(), args, **data, processing_class=tokenizer(), peft_config=lora() if adapted else None)

    pair = Pair(job, trl.SFTTrainer, make, trl.SFTConfig, **IN_FP32, gradient_accumulation_steps=2)
    pair.settings["per_device_eval_batch_size"] = 2  # TRL evaluates each batch by itself, on any number of ranks
    ours, _ = pair.assert_trains_as_stock(keys=("loss", "grad_norm", "eval_loss", "mean_token_accuracy"))
    ours.save_model()
    assert (job.folder / "ours" / ("adapter_model.safetensors" if adapted else "model.safetensors")).exists()


def dpo(job, reference, **settings):
    import trl

    def make(cls, args):
        columns = ("prompt", "chosen", "rejected")
        given = {"peft_config": lora()} if reference == "adapter off" else {}
        model = real.llama()
        if reference in ("given", "synchronized"):
            given["ref_model"] = real.llama()
        data = {"train_dataset": dataset(16, *columns), "eval_dataset": dataset(7, *columns)}
        return cls(model, args=args, **data, processing_class=tokenizer(), **given)

    settings |= {"precompute_ref_log_probs": reference == "precomputed"}
    settings |= {"sync_ref_model": reference == "synchronized", "ref_model_sync_steps": 2}
    return Pair(job, trl.DPOTrainer, make, trl.DPOConfig, **IN_FP32, **settings)


@on_ranks(2, ENGINES, reference=["given", "adapter off", "precomputed", "synchronized"])
def test_dpo(job, reference):
    ours, stock = dpo(job, reference).assert_trains_as_stock(keys=("loss", "grad_norm", "eval_loss", "rewards/margins"))
    if ours.ref_model is not None:
        assert is_sharded(ours.ref_model) == (job.shards_weights and job.size > 1)
        assert_close(job.weights(ours.ref_model), stock.ref_model.state_dict())


@on_ranks(2, ENGINES)
def test_a_reward_model(job):
    import trl

    def make(cls, args):
        data = {"train_dataset": dataset(16, "chosen", "rejected"), "eval_dataset": dataset(7, "chosen", "rejected")}
        return cls(scorer(), args, **data, processing_class=tokenizer())

    Pair(job, trl.RewardTrainer, make, trl.RewardConfig, **IN_FP32).assert_trains_as_stock(keys=("loss", "eval_loss"))


@on_ranks(2, ENGINES)
def test_grpo_trains_with_a_reference_and_a_reward_model(job):
    import trl

    def length(completions, **_):
        return [float(len(text)) for text in completions]

    def make(cls, args):
        with sw.world().main_first():
            real.llama().save_pretrained(job.folder / "start")
        rewards = {"reward_funcs": [length, scorer()], "reward_processing_classes": [None, tokenizer()]}
        data = {"train_dataset": dataset(8, "prompt"), "processing_class": tokenizer()}
        return cls(str(job.folder / "start"), args=args, **rewards, **data)

    sampling = {"num_generations": 2, "max_completion_length": 5, "beta": 0.1, "max_steps": 2}
    ours = Pair(job, trl.GRPOTrainer, make, trl.GRPOConfig, bf16=False, **sampling).ours()
    assert ours.args.generation_batch_size == 4
    ours.train()
    weights, start = job.weights(ours.model), job.weights(ours.ref_model)  # which compares the replicas
    assert all(value.isfinite().all() and not torch.equal(value, start[key]) for key, value in weights.items())
    assert logged(ours, "kl")[0] == pytest.approx(0, abs=1e-7) and logged(ours, "kl")[1] > 0
    sharded = job.shards_weights and job.size > 1
    assert is_sharded(ours.ref_model) == is_sharded(ours.reward_funcs[1]) == sharded
