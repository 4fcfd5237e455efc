"""What `export` writes, the model's own library opens."""

import errno
import itertools
import json
import os
import weakref

import pytest
import torch
from safetensors.torch import load_file

import shardwright as sw
from harness import ALL, adamw, assert_close, on_ranks, refusal, train_alone
from harness.folders import files_in
from harness.programs import shardwright
from shardwright.checkpoint import export as exporting
from shardwright.checkpoint import fetching
from zoo import plain, real


@on_ranks(2, ALL, make=[plain.HiddenButTrained, plain.TiedAcrossBlocks])
def test_a_plain_model_is_written_under_its_own_keys(job, make):
    model, _ = job.assert_trains_as_alone(make)
    sw.export(model, job.folder)
    assert_close(load_file(job.folder / "model.safetensors"), job.weights(model), 0)


@on_ranks(2, ["fsdp", "zero3"], ["cpu"], make=[real.llama, real.t5, real.vit, real.clip, real.mixtral, real.unet])
def test_from_pretrained_opens_it_live_and_from_a_checkpoint(job, make):
    model, _ = job.start(make)
    sw.export(model, job.folder / "live")
    sw.save(job.folder / "run", model)
    if job.rank == 0:
        exporting.export_checkpoint(job.folder / "run", job.folder / "offline")
        expected = job.build_alone(make)
        for name in ("live", "offline"):
            assert_close(type(expected).from_pretrained(job.folder / name).state_dict(), expected.state_dict(), 0)


@on_ranks(2, ["fsdp"], fresh=True)
def test_a_large_model_is_written_in_shards_that_replace_an_earlier_export(job):
    model, _ = job.start(real.llama)
    sw.export(model, job.folder)
    exporting.SHARD_BYTES = 4000
    sw.export(model, job.folder, dtype=torch.bfloat16)
    index = json.loads((job.folder / "model.safetensors.index.json").read_text())
    assert {file.name for file in job.folder.glob("*.safetensors")} == set(index["weight_map"].values())
    assert len(set(index["weight_map"].values())) > 2
    expected = job.build_alone(real.llama).bfloat16()
    assert_close(type(expected).from_pretrained(job.folder).state_dict(), expected.state_dict(), 0)


def with_saved_module():
    return real.lora_of(real.llama(tie_word_embeddings=False), modules_to_save=["lm_head"], use_dora=True)


@on_ranks(2, ["ddp", "fsdp"], one_rank=True, make=[real.lora, with_saved_module])
def test_peft_opens_the_adapter_alone(job, make):
    import peft

    model, opt = job.start(make)
    job.run(model, opt)
    sw.export(model, job.folder / "live")
    sw.save(job.folder / "run", model, trainable_only=True)
    if job.rank == 0:
        exporting.export_checkpoint(job.folder / "run", job.folder / "offline")
        for name in ("live", "offline"):
            assert all(
                "lora_" in key or "lm_head" in key for key in load_file(job.folder / name / "adapter_model.safetensors")
            )
            base = job.build_alone(lambda: real.llama(tie_word_embeddings=make is real.lora))
            loaded = peft.PeftModel.from_pretrained(base, job.folder / name, torch_device="cpu")
            assert_close(loaded.state_dict(), train_alone(make, job.size).state_dict())


@on_ranks(2, ["fsdp"])
def test_a_failure_to_write_reaches_every_rank(job):
    model, _ = job.start(plain.Net)
    (job.folder / "file").touch()
    with refusal("cannot write"):
        sw.export(model, job.folder / "file")


@pytest.mark.sampled(1)
@pytest.mark.parametrize("ema", [False, True])
def test_the_command_exports_the_stored_sample(tmp_path, ema):
    sample = __file__.replace("test_export.py", "format-1")
    shardwright("export", sample, tmp_path, *["--ema"] * ema)
    start, end = (train_alone(plain.Net, 2, adamw, steps=steps).state_dict() for steps in (0, 1))
    assert_close(
        load_file(tmp_path / "model.safetensors"), {k: (start[k] + v) / 2 if ema else v for k, v in end.items()}
    )


def llava():
    transformers = pytest.importorskip("transformers")
    parts = {"vision_config": {**real.VISION, "model_type": "clip_vision_model"}, "text_config": dict(real.TEXT)}
    return transformers.LlavaForConditionalGeneration(transformers.LlavaConfig(**parts))


@pytest.mark.sampled(1)
@on_ranks(2, ["fsdp", "zero3"], ["cpu"], make=[real.mixtral, llava])
def test_original_keys_are_those_of_save_pretrained(job, make):
    model, fetched, full_value = job.prepare(job.build(make)), [], fetching.full_value

    def watched(source):
        tensor = full_value(source)
        if tensor is not None:
            fetched.append(weakref.ref(tensor))
            assert sum(reference() is not None for reference in fetched) <= 3, "the main rank holds a few at a time"
        return tensor

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fetching, "full_value", watched)
        sw.export(model, job.folder / "live", dtype="bf16", original_keys=True)
    sw.save(job.folder / "run", model)
    with refusal("True or False"):
        sw.export(model, job.folder, original_keys="no")
    if job.rank == 0:
        assert len(fetched) == len(list(model.parameters()))
        exporting.export_checkpoint(job.folder / "run", job.folder / "offline", "bf16", original_keys=True)
        alone = job.build_alone(make).bfloat16()
        alone.save_pretrained(job.folder / "alone")
        expected = load_file(job.folder / "alone/model.safetensors")
        assert expected.keys() != alone.state_dict().keys()
        for name in ("live", "offline"):
            assert_close(load_file(job.folder / name / "model.safetensors"), expected, 0)


def opened(folder):
    """The config's mark and the weights' values, as a reader finds them, or None if it cannot open the folder."""
    index, files = folder / "model.safetensors.index.json", list(folder.glob("*.safetensors"))
    if not files or (
        index.exists() and not all((folder / f).exists() for f in json.loads(index.read_text())["weight_map"].values())
    ):
        return None
    values = [value.unique().item() for file in files for value in load_file(file).values()]
    return json.loads((folder / "config.json").read_text())["mark"], values


@pytest.mark.sampled(1)
@on_ranks(1, ["single"], ["cpu"], sizes=[(4000, 4000), (10**6, 4000), (4000, 10**6), (10**6, 10**6)])
def test_an_export_that_stops_at_any_rename_is_whole_or_absent(job, sizes):
    def export(value, size):
        for param in model.parameters():
            torch.nn.init.constant_(param, value)
        model.config.mark = value
        patch.setattr(exporting, "SHARD_BYTES", size)
        sw.export(model, job.folder)

    def watched(*arguments):
        if next(renames) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(*arguments)
        assert opened(job.folder) in (None, *whole), "a kill here would leave a folder that opens with wrong weights"

    model, replace = real.llama(num_hidden_layers=1), os.replace
    whole = [(value, [value] * len(list(model.parameters()))) for value in (1, 2)]
    (job.folder / "tokenizer.json").write_text("mine")
    with pytest.MonkeyPatch.context() as patch:
        export(1, sizes[0])
        before = files_in(job.folder)
        patch.setattr(os, "replace", watched)
        for failing in itertools.count():  # noqa: B007
            renames = itertools.count()
            try:
                export(2, sizes[1])
                break
            except sw.ShardwrightError as error:
                assert "No space left" in str(error)
            assert opened(job.folder) == whole[0] and files_in(job.folder) == before
    assert failing >= 3 and opened(job.folder) == whole[1] and (job.folder / "tokenizer.json").read_text() == "mine"
    assert not any(name.startswith(".") for name in files_in(job.folder))
