"""Hugging Face streams and collators that drop samples: every sample comes once."""

import pytest
import torch
from torch.utils import data

import shardwright as sw
from harness import on_ranks, refusal


def stream(count=23, shards=4):
    return pytest.importorskip("datasets").Dataset.from_dict({"n": list(range(count))}).to_iterable_dataset(shards)


def split(dataset, rank, size):
    return pytest.importorskip("datasets.distributed").split_dataset_by_node(dataset, rank, size)


class Wrapping(data.IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


def stateful(*args, **kwargs):
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(*args, **kwargs)


def shuffled(dataset):
    return dataset.shuffle(seed=0, buffer_size=8, max_buffer_input_shards=1)


def lopsided(job):
    return split(stream(92).filter(lambda row: row["n"] < 20 or 23 <= row["n"] < 26), job.rank, job.size).map(
        lambda row: {"n": row["n"] if row["n"] < 20 else row["n"] - 3}
    )


STREAMS = {
    "plain": lambda job: data.DataLoader(stream(), 4),
    "shuffled": lambda job: data.DataLoader(stream().shuffle(seed=0, buffer_size=8), 4),
    "shuffled, workers": lambda job: data.DataLoader(shuffled(stream()), 4, num_workers=2),
    "shuffled, stateful": lambda job: stateful(shuffled(stream()), 4),
    "split unevenly": lambda job: data.DataLoader(lopsided(job), 4),
    "split unevenly, workers": lambda job: data.DataLoader(lopsided(job), 8, num_workers=1),
    "split unevenly, stateful": lambda job: stateful(lopsided(job), 4),
    "split by sample": lambda job: data.DataLoader(split(shuffled(stream(shards=3)), job.rank, job.size), 4),
    "split and wrapped": lambda job: data.DataLoader(Wrapping(split(stream(), job.rank, job.size)), 4),
}


@pytest.mark.sampled(1)
@on_ranks(2, devices=["cpu"], kind=list(STREAMS))
def test_a_stream_gives_every_sample_once_wherever_it_is_resumed(job, kind):
    def run(loader, folder=None):
        log = []
        for _ in range(loader.epoch, 2):
            for batch in loader:
                log.append((batch["n"].tolist(), sw.gather(batch["n"], loader=loader).tolist()))
                if folder:
                    sw.save(folder / str(len(log)), loader)
        return log

    whole = run(job.prepare(STREAMS[kind](job)), job.folder)
    assert sorted(row for _, rows in whole for row in rows) == sorted([*range(23)] * 2)
    for done in range(1, len(whole)):
        loader = job.prepare(STREAMS[kind](job))
        sw.load(job.folder / str(done), loader)
        next(iter(loader))
        assert run(loader) == whole[done:], f"resumed after {done}"


@on_ranks(2, devices=["cpu"])
def test_a_stream_whose_order_cannot_be_repeated_is_refused(job):
    with refusal("the same seed="):
        job.prepare(data.DataLoader(stream().shuffle(), 4))
    loader = job.prepare(data.DataLoader(stream().shuffle(seed=1), 4))
    for _ in loader:
        sw.save(job.folder, loader)
        break
    with refusal("seed"):
        sw.load(job.folder, job.prepare(data.DataLoader(stream().shuffle(seed=2), 4)))
    with refusal("still the same on several ranks"):
        job.prepare(data.DataLoader(data.ChainDataset([split(stream(), job.rank, job.size), stream()]), 4))


class Rows(data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def dropping(rows):
    rows = [row for row in rows if row is not None]
    return data.default_collate(rows) if rows else None


@on_ranks(2, devices=["cpu", "sim"], streamed=[False, True], workers=[0, 1])
def test_gather_follows_a_collator_that_drops_samples(job, streamed, workers):
    # Rank 1's last batch is samples 9 and 10, and sample 0 as padding.
    for broken in [{4}, {0}, {9}, {9, 10}, {0, 10}, {0, 9, 10}, {0, 1, 2}, {6, 7, 8, 9, 10, 0}]:
        rows = [None if n in broken else {"n": torch.tensor([n, n]), "name": str(n)} for n in range(11)]
        loader = job.prepare(
            data.DataLoader(Rows(rows) if streamed else rows, 3, collate_fn=dropping, num_workers=workers)
        )
        found = [sw.gather(batch, loader=loader) for batch in loader]
        kept = [n for n in range(11) if n not in broken]
        assert torch.cat([batch["n"] for batch in found if batch]).tolist() == [[n, n] for n in kept]
        assert [name for batch in found if batch for name in batch["name"]] == list(map(str, kept))


@on_ranks(2, devices=["cpu"])
def test_an_empty_batch_may_be_gathered_as_no_rows_and_may_not_be_skipped(job):
    loader = job.prepare(data.DataLoader([None, None, *range(2, 12)], 2, collate_fn=dropping))
    found = [sw.gather(torch.empty(0) if batch is None else batch, loader=loader) for batch in loader]
    assert torch.cat(found).tolist() == list(range(2, 12))
    with refusal("pass None"):
        for batch in loader:
            if batch is not None:
                sw.gather(batch, loader=loader)


@on_ranks(2, devices=["cpu"])
def test_rows_that_cannot_be_matched_to_samples_are_refused(job):
    loader = job.prepare(data.DataLoader(range(5), 3, collate_fn=lambda rows: torch.tensor(rows[1:])))
    for batch in loader:
        with refusal("cannot find the padding"):
            sw.gather(batch, loader=loader)
        with refusal("has 1 rows"):
            sw.gather(batch[:1], loader=loader)
        with refusal("has no rows"):
            sw.gather(None, loader=loader)


@on_ranks(2, devices=["cpu"])
def test_a_collator_or_a_batch_size_that_is_set_between_epochs_is_used(job):
    def story(loader, size, gather):
        epochs = [[gather(batch).tolist() for batch in loader]]
        loader.collate_fn = lambda rows: -torch.tensor(rows)
        loader.batch_sampler.batch_size = 2 * size
        return [*epochs, [gather(batch).tolist() for batch in loader], len(loader)]

    loader = job.prepare(data.DataLoader(range(8), 1))
    assert story(loader, 1, sw.gather) == story(data.DataLoader(range(8), 2), 2, lambda batch: batch)
