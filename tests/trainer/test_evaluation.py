"""`evaluate` and `predict` count each sample once, in the loss too."""

import numpy
import pytest
import torch

from harness import on_ranks
from zoo import plain, real
from zoo.trainers import STEP, Pair, causal, logged, texts

transformers = pytest.importorskip("transformers")


def counting(prediction):
    return {"samples": len(prediction.label_ids), "checksum": float(prediction.label_ids.clip(0).sum())}


def assert_same_metrics(found, expected):
    exact = {key: value for key, value in expected.items() if not key.endswith(("time", "second"))}
    assert {key: found[key] for key in exact} == pytest.approx(exact, abs=1e-5)


@on_ranks(2, ["ddp", "fsdp", "zero3"], split_batches=[False, True])
def test_sets_of_any_length(job, split_batches):
    pair = causal(job, keywords=lambda: {"compute_metrics": counting})
    sets = [texts(count, seed=count) for count in (1, 2, 3, 4, 5, 6, 7)]
    with pair.stock() as stock:
        expected = [stock.predict(samples) for samples in sets]
    split = {"accelerator_config": {"split_batches": True}, "per_device_eval_batch_size": STEP}
    ours = pair.ours(**split) if split_batches else pair.ours()
    for samples, wanted in zip(sets, expected, strict=True):
        found = ours.predict(samples)
        assert found.metrics["test_samples"] == len(samples)
        assert_same_metrics(found.metrics, wanted.metrics)
        numpy.testing.assert_allclose(found.predictions, wanted.predictions, atol=1e-5)


class Regression(plain.Net):
    def forward(self, x, labels):
        predicted = self.head(self.features(x))
        return {"loss": (predicted - labels).square().mean(), "predicted": predicted}


@on_ranks(4, ["fsdp"], ["cpu"])
def test_a_mean_over_samples_on_four_ranks_with_workers_and_metrics_by_batch(job):
    rows = [{"x": each["x"], "labels": each["y"]} for each in plain.samples(21)]
    seen = []

    def by_batch(prediction, compute_result):
        seen.append((prediction.label_ids, compute_result))
        return {}

    def make(cls, args):
        return cls(Regression(), args, eval_dataset=rows, compute_metrics=by_batch)

    pair = Pair(job, transformers.Trainer, make, batch_eval_metrics=True, per_device_eval_batch_size=2)
    with pair.stock() as stock:
        expected = stock.evaluate()
    seen.clear()
    assert_same_metrics(pair.ours(dataloader_num_workers=1).evaluate(), expected)
    assert torch.equal(torch.cat([labels for labels, _ in seen]), torch.stack([row["labels"] for row in rows]))
    assert [is_last for _, is_last in seen] == [False, False, False, True]


@on_ranks(2, ["ddp", "fsdp", "zero3"])
def test_seq2seq_generates_during_and_after_training(job):
    def make(cls, args):
        # T5 takes the mean of each rank's tokens, which is that of all tokens if the ranks have equally many.
        rows = [{**row, "labels": row["input_ids"]} for row in texts(16)]
        data = {"train_dataset": rows, "eval_dataset": texts(5, seed=1)}
        return cls(real.t5(), args, **data, compute_metrics=lambda p: {"tokens": float(p.predictions.clip(0).sum())})

    generation = {"predict_with_generate": True, "generation_max_length": 5, "eval_strategy": "steps", "eval_steps": 2}
    generation["per_device_eval_batch_size"] = 2
    pair = Pair(job, transformers.Seq2SeqTrainer, make, transformers.Seq2SeqTrainingArguments, **generation)
    with pair.stock() as stock:
        stock.train()
        expected = stock.predict(texts(3, seed=2), num_beams=2)
    ours = pair.ours()
    ours.train()
    pair.assert_same(ours, stock, keys=("loss", "eval_loss"), tolerance=1e-4)
    assert logged(ours, "eval_tokens") == logged(stock, "eval_tokens") != []
    assert ours.predict(texts(3, seed=2), num_beams=2).predictions.tolist() == expected.predictions.tolist()
