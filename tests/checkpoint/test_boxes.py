"""A checkpoint stores boxes of any dimension, and its bookkeeping does not grow with tensors times ranks."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import shardwright as sw
from harness import ALL, adamw, assert_close, on_ranks, refusal, run_on_ranks, train_alone
from harness.oracle import build, run_alone
from shardwright.checkpoint import datafile, reader, tiling
from shardwright.checkpoint.export import export_checkpoint
from shardwright.distributed.mesh import MeshDim
from shardwright.distributed.sharding import DimShard, FlatShard, Owned, Replicated
from zoo.plain import Net

SAMPLE = Path(__file__).with_name("format-2")


class FewRows(nn.Module):
    """FSDP on two ranks cuts `gate` and `experts` along dimension 1, and `mix` along 2. The sample is of this class."""

    def __init__(self):
        super().__init__()
        self.stem, self.gate = nn.Linear(8, 8), nn.Linear(8, 3)
        self.experts, self.mix = nn.Parameter(torch.randn(3, 8, 2) / 3), nn.Parameter(torch.randn(1, 3, 2))
        self.scale = nn.Parameter(torch.tensor(0.5))

    def batch(self, generator):
        return {"x": torch.randn(4, 8, generator=generator)}

    def forward(self, x):
        x = self.stem(x).tanh()
        outputs = torch.einsum("bi,eio->beo", x, self.experts) * self.gate(x).softmax(-1)[..., None]
        return (outputs * self.scale - self.mix).square().mean()


def save_after_one_step(job, **options):
    model, opt = job.start(FewRows, adamw, **options)
    if job.engine == "fsdp" and job.size > 1:
        assert [param.placements[-1].dim for param in (model.gate.weight, model.experts, model.mix)] == [1, 1, 2]
    ema = sw.EMA(model, 0.5)
    job.run(model, opt, [0])
    ema.update()
    sw.save(job.folder, model, opt, ema, extras={"note": torch.arange(3)})


def after_one_step(ranks):
    """The oracle's model, optimizer and average."""
    model = build(FewRows)
    opt, start = adamw(model), {key: value.clone() for key, value in model.state_dict().items()}
    run_alone(model, opt, ranks, [0])
    return model, opt, {key: (start[key] + value) / 2 for key, value in model.state_dict().items()}


def assert_resumes(job, saved_on, path=None, **options):
    model, opt = job.start(FewRows, adamw, **options)
    ema = sw.EMA(model, 0.1)
    assert sw.load(path or job.folder, model, opt, ema)["note"].tolist() == [0, 1, 2]
    alone, alone_opt, average = after_one_step(saved_on)
    with ema.applied():
        job.assert_weights(model, average)
    job.run(model, opt, [1, 2])
    job.assert_weights(model, job.run_alone(alone, alone_opt, [1, 2]))


@on_ranks(2, ALL, ["cpu"])
def test_the_stored_sample_of_format_2_opens_whole(job):
    """`save_after_one_step` wrote it under FSDP on two ranks. Never write it again."""
    assert_resumes(job, 2, SAMPLE)


@pytest.mark.parametrize("ema", [False, True])
def test_the_stored_sample_of_format_2_is_exported(tmp_path, ema):
    export_checkpoint(SAMPLE, tmp_path, ema=ema)
    model, _, average = after_one_step(2)
    assert_close(load_file(tmp_path / "model.safetensors"), average if ema else model.state_dict())


@on_ranks(2, ALL[1:])
def test_what_any_engine_saved_resumes_in_column_shards(job):
    save_after_one_step(job)
    job.shards_weights = True
    job.options = {"engine": "fsdp", "device": job.device_type}
    assert_resumes(job, 2)


@on_ranks(2, ["fsdp"], ["cpu"])
def test_format_1_opens_in_column_shards(job):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardwright.planning.shards.EVEN_ENOUGH", 1)  # or rows would do for this model
        model, opt = job.start(Net, adamw)
    assert model.head.weight.placements[0].dim == 1
    sw.load(SAMPLE.with_name("format-1"), model, opt)
    expected = job.build_alone(Net)
    job.run_alone(expected, alone_opt := adamw(expected), [0])
    job.assert_weights(model, expected)
    moment = opt.state[model.head.weight]["exp_avg"].full_tensor()
    torch.testing.assert_close(moment, alone_opt.state[expected.head.weight]["exp_avg"])


@on_ranks(3, ["fsdp", "zero2", "zero3", "fairscale1"], ["cpu"])
def test_column_shards_resume_on_another_rank_count(job):
    assert_resumes(job, 2, SAMPLE)


def save_in_pieces(job, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiling, "_PIECE", 16)  # so that replicas divide even these shards
        save_after_one_step(job, **options)


@pytest.mark.parametrize(("engine", "options"), [("fsdp", {"shard_size": 2}), ("ddp", {})])
def test_replicas_share_the_writing_and_any_mesh_reads_it(tmp_path, engine, options):
    run_on_ranks(save_in_pieces, 4, engine, "cpu", tmp_path, **options)
    files = [load_file(file) for file in tmp_path.rglob("rank-*")]
    assert [file["model 0/stem.weight"].numel() for file in files] == [16] * 4
    run_on_ranks(assert_resumes, 4, "fsdp", "cpu", tmp_path, saved_on=4, shard_size=2)
    run_on_ranks(assert_resumes, 2, "zero3", "cpu", tmp_path, saved_on=4)


@on_ranks(2, ["fsdp"])
def test_column_shards_are_gathered_exported_and_saved_in_the_background(job):
    model, opt = job.assert_trains_as_alone(FewRows)
    expected = job.weights(model)
    sw.export(model, job.folder / "direct")
    saving = sw.save(job.folder / "run", model, opt, background=True)
    job.run(model, opt, [3])
    saving.result()
    if job.rank == 0:
        export_checkpoint(job.folder / "run", job.folder / "offline")
        for name in ("direct", "offline"):
            assert_close(load_file(job.folder / name / "model.safetensors"), expected, 0)


@on_ranks(2, ["zero2", "fsdp"], ["cpu"])
def test_boxes_that_are_larger_than_the_buffer_are_read_row_by_row(job):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "_BLOCK", 12)
        assert_resumes(job, 2, SAMPLE)


class Factored(torch.optim.Optimizer):
    """Keeps Adafactor's row and column statistics, in steps that work on FSDP's shards."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            state, scale = self.state[param], 1e-3
            for dim in range(param.dim()):
                mean = param.grad.square().mean(dim, keepdim=True)
                state[f"mean {dim}"] = (state.get(f"mean {dim}", mean) + mean) / 2
                scale = scale + state[f"mean {dim}"]
            param -= self.defaults["lr"] * param.grad / scale**0.5


class TwoRows(FewRows):
    """On two ranks, a shard of the first matrix has the shape of one of its statistics."""

    def __init__(self):
        nn.Module.__init__(self)
        self.layers = nn.Sequential(nn.Linear(8, 2, bias=False), nn.Tanh(), nn.Linear(2, 3, bias=False))

    def forward(self, x):
        return (self.layers(x) - 1).square().mean()


@on_ranks(2, ["fsdp"], ["cpu"])
def test_a_statistic_with_the_shape_of_a_shard_is_not_taken_for_one(job):
    def factored(model):
        return Factored(model.parameters())

    model, opt = job.start(TwoRows, factored)
    job.run(model, opt, [0])
    sw.save(job.folder, model, opt)
    for engine in ("fsdp", "fairscale"):
        model, opt = job.start(TwoRows, factored, engine=engine)
        sw.load(job.folder, model, opt)
        assert all(state["mean 0"].shape == (1, param.shape[1]) for param, state in opt.state.items())
        job.run(model, opt, [1, 2])
        job.assert_weights(model, train_alone(TwoRows, 2, factored))


@on_ranks(2, ["ddp", "fairscale2"], ["cpu"])
def test_adafactor_resumes(job):
    job.assert_resumes_as_alone(FewRows, lambda model: torch.optim.Adafactor(model.parameters()))


@on_ranks(2, ["fsdp"], ["cpu"])
def test_state_that_one_rank_lacks_is_refused_by_save(job):
    model, opt = job.start(FewRows, adamw)
    job.run(model, opt, [0])
    if job.rank == 1:
        del opt.state[model.experts]
    with refusal("rank 1", "experts['exp_avg']", "on all ranks"):
        sw.save(job.folder / "run", model, opt)
    sw.world().barrier()
    assert not list(job.folder.iterdir())


@on_ranks(1, ["single"], ["cpu"])
def test_a_sound_file_of_another_save_is_refused(job):
    for name in ("a", "b"):
        sw.save(job.folder / name, nn.Linear(2, 2))
    (ours,), (theirs,) = ((job.folder / name).rglob("rank-*") for name in ("a", "b"))
    shutil.copy(theirs, ours)
    with refusal(ours.name, "corrupted"):
        sw.load(job.folder / "a", nn.Linear(2, 2))
    with refusal(ours.name, "corrupted"):
        export_checkpoint(job.folder / "a", job.folder / "out")


# What grows with the ranks


class Even(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(16)))

    batch = FewRows.batch

    def forward(self, x):
        return self.layers(x).square().mean()


def save_and_count(job):
    """Returns the manifest's size and how many tensors this rank was sent a description of."""
    model, opt = job.start(Even, adamw)
    job.run(model, opt, [0])
    received, receive = [], dist.recv_object_list
    sent_to_all, all_gather = [], dist.all_gather_object

    def recording(objects, *arguments):
        receive(objects, *arguments)
        received.append(objects[0])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "recv_object_list", recording)
        patch.setattr(dist, "all_gather_object", lambda *a: sent_to_all.append(a[1]) or all_gather(*a))
        sw.save(job.folder, model, opt)
    assert all(isinstance(value, int) for value in sent_to_all)  # the audit's digests
    described = sum(len(message[0]) for message in received if isinstance(message, tuple))
    return (job.folder / "shardwright.json").stat().st_size, described


@pytest.mark.parametrize(("engine", "sent"), [("ddp", 0), ("fsdp", 0), ("zero3", 0), ("zero1", 36), ("fairscale1", 36)])
def test_the_manifest_grows_by_a_record_a_rank_and_each_tensor_is_described_once(tmp_path, engine, sent):
    """Where ranks own parameters, rank 0 hears of the three state tensors of the twelve that are not its own."""
    (small, _), _ = run_on_ranks(save_and_count, 2, engine, "cpu", tmp_path)
    (large, described), *others = run_on_ranks(save_and_count, 4, engine, "cpu", tmp_path)
    assert large - small <= 2 * 100
    assert [described, *(count for _, count in others)] == [sent, 0, 0, 0]


@on_ranks(4, ["fsdp", "zero3"], ["cpu"])
def test_a_loading_rank_opens_its_own_file_and_rank_0s_and_reads_only_the_rows_that_it_needs(job):
    model, opt = job.start(Even, adamw)
    job.run(model, opt, [0])
    sw.save(job.folder, model, opt)
    opened, rows, open_path, read_row = set(), [], Path.open, datafile.read_row
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "open", lambda path, *a, **k: opened.add(path.name) or open_path(path, *a, **k))
        patch.setattr(datafile, "read_row", lambda file, *a: rows.append((file.name, a[-1])) or read_row(file, *a))
        sw.load(job.folder, model, opt)
    assert opened == {"shardwright.json", "rank-00000.safetensors", f"rank-{job.rank:05d}.safetensors"}
    # For each parameter its shard, two moments and the step; then the directory, the random state and its tensor.
    assert len(set(rows)) == 16 * 4 + 3


def ranks(size, stride=1, rank=0):
    return MeshDim(rank=rank, size=size, job_ranks=range(0, size * stride, stride), make_group=None)


def specs_of(shape, shards, replicas):
    """One of each kind, on a mesh of shards × replicas."""
    common = {"shape": torch.Size(shape), "shards": ranks(shards), "replicas": ranks(replicas, shards)}
    partition = -(-common["shape"].numel() // (shards - 1))
    return [
        *(DimShard(**common, dim=dim) for dim in range(len(shape))),
        FlatShard(**common, partition=partition, offset=partition // 2),
        Owned(**common, owner=shards - 1),
        Replicated(shape=common["shape"], shards=ranks(1), replicas=ranks(shards * replicas)),
    ]


@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (7,), (2, 9), (5, 1, 4)])
def test_the_chunks_of_every_spec_cover_the_tensor_once_and_lie_in_their_writers_shards(shape, monkeypatch):
    monkeypatch.setattr(tiling, "_PIECE", 8)
    full = torch.arange(torch.Size(shape).numel()).view(shape)
    for shards, replicas in itertools.product((2, 4), (1, 3)):
        specs = dict(enumerate(specs_of(shape, shards, replicas)))
        tilings = tiling.balance({name: tiling.tiling_of(spec, torch.int64, True) for name, spec in specs.items()})
        for name, rule in tilings.items():
            written = {rank: box for rank in range(shards * replicas) if (box := rule.chunk_of(rank))}
            elements = []
            for rank, box in written.items():
                chunk = full.view(rule.bounds.sizes)[tiling.slices_within(rule.bounds, box)].flatten().tolist()
                assert set(chunk) <= set(specs[name].select(full, rank % shards).flatten().tolist())
                assert rule.chunks_in(box) == [(rank, box)]
                elements += chunk
            assert sorted(elements) == full.flatten().tolist()


def test_on_1024_ranks_the_rules_are_as_long_as_on_8_and_a_shard_meets_one_chunk():
    def rules(shards, replicas):
        specs = specs_of((8192, 8192), shards, replicas)
        return tiling.balance({str(i): tiling.tiling_of(spec, torch.float32, True) for i, spec in enumerate(specs)})

    few, many = rules(8, 1), rules(1024, 1)
    assert len(json.dumps(tiling.to_json(many))) - len(json.dumps(tiling.to_json(few))) < 16
    assert [chunk.rank for chunk in many["1"].chunks_in(many["1"].shard_of(700))] == [700]
    for replicated in (many["4"], rules(128, 8)["0"]):  # more replicas make no more chunks than 4 MiB pieces
        assert len(replicated.chunks_in(replicated.bounds)) <= 128
