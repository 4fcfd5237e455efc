"""`normalize` before an ordinary `transformers.Trainer`."""

import warnings

import pytest
import torch

import shardwright as sw
from harness import assert_close, on_ranks
from zoo import plain, real
from zoo.trainers import warnings_of


def train(model, opt, folder, resume=None):
    import transformers

    arguments = transformers.TrainingArguments(
        folder, max_steps=4, save_steps=2, per_device_train_batch_size=2, report_to=[], disable_tqdm=True
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=plain.samples(8), optimizers=(opt, None))
    trainer.train(resume)
    return {key: value.cpu() for key, value in model.state_dict().items()}


@on_ranks(1, ["single"], ["cpu"], fresh=True)
def test_the_tower_is_cured_and_trainers_own_checkpoints_resume_with_galore(job):
    from galore_torch.galore_projector import GaLoreProjector

    def start(model):
        return model, real.galore(model)

    with pytest.raises(RuntimeError, match="dtype"):
        train(*start(job.build(plain.Llava)), job.folder)
    alone = job.build(plain.Llava)
    alone.vision_tower[0].float()
    expected = train(*start(alone), job.folder / "alone")
    assert_close(train(*sw.normalize(*start(job.build(plain.Llava))), job.folder), expected)
    with torch.serialization.safe_globals([GaLoreProjector]):
        assert_close(
            train(*sw.normalize(*start(job.build(plain.Llava))), job.folder, str(job.folder / "checkpoint-2")), expected
        )


@on_ranks(1, ["single"], env={"SIMGPU_DEVICES": 1, "ACCELERATE_TORCH_DEVICE": "sim:0"})
def test_on_a_device_strays_and_galores_projector_follow(job):
    import transformers
    from galore_torch.galore_projector import GaLoreProjector

    # Trainer knows only the device types that it lists.
    transformers.TrainingArguments.device = property(lambda arguments: arguments._setup_devices and job.device)

    def start():
        model = job.build(plain.Llava)
        model.stem.to(job.device)
        return model, real.galore(model)

    with pytest.raises(RuntimeError, match=r"device|dtype"):
        train(*start(), job.folder)
    expected = train(*sw.normalize(*start()), job.folder)
    with torch.serialization.safe_globals([GaLoreProjector]):
        assert_close(train(*sw.normalize(*start()), job.folder, str(job.folder / "checkpoint-2")), expected, 0)


@on_ranks(1, ["single"], ["cpu"], fresh=True, env={"SHARDWRIGHT_ENGINE": "fsdp"})
def test_an_engine_that_nothing_will_use_is_warned_of(job):
    with warnings_of(job, "engine='fsdp' was asked for", "sw.trainer(Trainer)"):
        sw.normalize(job.build(plain.Llava))
    sw.trainer(pytest.importorskip("transformers").Trainer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        sw.normalize(job.build(plain.Llava))
