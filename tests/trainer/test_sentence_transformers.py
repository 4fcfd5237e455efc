"""`SentenceTransformerTrainer`, which keeps the model inside its loss and has its own files and evaluators."""

import importlib.util

import pytest
import torch

import shardwright as sw
from harness import assert_close, on_ranks
from zoo import real
from zoo.trainers import STEP, Pair, dataset, one_process, sentences, tokenizer, warnings_of

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("sentence_transformers"), reason="it is not installed")
ENGINES = ["ddp", "fsdp", "zero2", "zero3"]


def embedder(job, loss="CosineSimilarityLoss", samples=16, **settings):
    import sentence_transformers as st
    import transformers
    from sentence_transformers.sentence_transformer import evaluation, losses

    start = str(job.folder / f"start-{job.rank}")
    with one_process():
        torch.manual_seed(0)
        transformers.BertModel(transformers.BertConfig(**real.TEXT, **real.NO_DROPOUT)).save_pretrained(start)
        tokenizer().save_pretrained(start)

    def make(cls, args):
        model = st.SentenceTransformer(start, device="cpu")
        scores = [number % 2 if loss == "SoftmaxLoss" else number % 5 / 4 for number in range(samples)]
        pairs = dataset(samples, "first", "second", label=scores)
        evaluator = evaluation.EmbeddingSimilarityEvaluator(sentences(9, 7), sentences(9, 8), [*range(9)], batch_size=2)
        more = {
            "SoftmaxLoss": lambda: (16, 2),
            "GISTEmbedLoss": lambda: [st.SentenceTransformer(start, device="cpu")],
            "MatryoshkaLoss": lambda: (losses.CosineSimilarityLoss(model), [16, 8]),
        }
        criterion = getattr(losses, loss)(model, *more.get(loss, tuple)())
        return cls(model, args, pairs, pairs.select(range(8)), criterion, evaluator)

    kind = st.SentenceTransformerTrainingArguments
    return Pair(job, st.SentenceTransformerTrainer, make, kind, eval_strategy="steps", eval_steps=2, **settings)


@on_ranks(2, ENGINES)
def test_it_trains_evaluates_saves_and_resumes(job):
    from sentence_transformers import SentenceTransformer

    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": False}
    pair = embedder(job, save_strategy="steps", save_steps=2, **best)
    ours, stock = pair.assert_trains_as_stock(keys=("loss", "grad_norm", "eval_loss", "eval_pearson_cosine"))
    assert ours.state.best_model_checkpoint.endswith("checkpoint-2")
    resumed = pair.ours("resumed", load_best_model_at_end=False)
    resumed.train(str(job.folder / "ours/checkpoint-2"))
    resumed.save_model()
    saved = SentenceTransformer(str(job.folder / "resumed"), device="cpu")
    last = SentenceTransformer(f"{stock.args.output_dir}/checkpoint-4", device="cpu")
    assert_close(saved.state_dict(), last.state_dict())


@on_ranks(2, ENGINES)
def test_a_loss_with_weights_of_its_own(job):
    ours, stock = embedder(job, "SoftmaxLoss").assert_trains_as_stock()
    assert_close({k: v.cpu() for k, v in ours.loss.classifier.state_dict().items()}, stock.loss.classifier.state_dict())


@on_ranks(2, ["ddp", "fsdp", "zero3"], loss=["GISTEmbedLoss", "MatryoshkaLoss", "CachedMultipleNegativesRankingLoss"])
def test_losses_that_hold_a_guide_replace_forward_or_run_their_own_backward(job, loss):
    pair = embedder(job, loss)
    # In-batch negatives are those of one rank's micro-batch.
    stock = pair.trained_stock(per_device_train_batch_size=STEP // job.size, gradient_accumulation_steps=job.size)
    ours = pair.ours()
    ours.train()
    pair.assert_same(ours, stock, tolerance=1e-4)


@on_ranks(2, ["fsdp"], ["cpu"])
def test_batches_that_do_not_divide_among_the_ranks_do_not_hang(job):
    ours = embedder(job, samples=10).ours()
    with warnings_of(job, "5 batches do not divide among 2 ranks"):
        ours.train()
    assert sw.gather([ours.state.global_step]) == [4, 4]


@on_ranks(2, ["ddp", "fsdp", "zero3"], method=["save_pretrained", "save"])
def test_every_rank_saves_the_trained_model_itself(job, method):
    from sentence_transformers import SentenceTransformer

    ours, stock = embedder(job, max_steps=1).assert_trains_as_stock()
    getattr(ours.model, method)(str(job.folder / "final"))
    sw.world().barrier()
    assert "# tensor([[" in (job.folder / "final/README.md").read_text()  # the card shows what the model computes
    assert_close(SentenceTransformer(str(job.folder / "final"), device="cpu").state_dict(), stock.model.state_dict())
