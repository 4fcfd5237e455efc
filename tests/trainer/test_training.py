"""`sw.trainer(Trainer)` ends with the weights and logs of the stock class in one process."""

import pytest

from harness import ALL, assert_close, on_ranks
from zoo.trainers import causal, is_sharded

transformers = pytest.importorskip("transformers")


@on_ranks(2, ALL, ["cpu", "sim"])
def test_it_trains_evaluates_and_saves_as_the_stock_class(job):
    pair = causal(job, samples=20, gradient_accumulation_steps=2, max_grad_norm=0.5, eval_strategy="steps")
    ours, stock = pair.assert_trains_as_stock(keys=("loss", "grad_norm", "learning_rate", "eval_loss", "total_flos"))
    assert is_sharded(ours.model) == (job.shards_weights and job.size > 1)
    assert ours.args.device == ours.model.device == job.device
    ours.save_model(job.folder / "saved")
    saved = transformers.AutoModelForCausalLM.from_pretrained(job.folder / "saved")
    assert_close(saved.state_dict(), stock.model.state_dict())
