"""What `export` writes, the model's own library opens."""

import json

import pytest
import torch
from safetensors.torch import load_file

import shardwright as sw
from harness import ALL, adamw, assert_close, on_ranks, refusal, train_alone
from harness.programs import shardwright
from shardwright.checkpoint import export as exporting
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
