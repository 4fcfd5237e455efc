"""Who calls `save_state`, what hooks are given, and that each such checkpoint resumes."""

import os
import time

import pytest
import torch
from accelerate import utils
from safetensors.torch import load_file, save_file

import shardwright as sw
from harness import adamw, on_ranks, refusal, run_on_ranks, train_alone
from harness.programs import ROOT, shardwright
from zoo.plain import Net


class Note:
    def __init__(self, text=""):
        self.text = text

    def state_dict(self):
        return {"text": self.text}

    def load_state_dict(self, state):
        self.text = state["text"]


def start(job, hooks=False, **arguments):
    accelerator, model = sw.Accelerator(**arguments, **job.options), job.build(Net)
    if hooks:
        add_hooks(accelerator)
    return accelerator, *accelerator.prepare(model, adamw(model))


def add_hooks(accelerator):
    """They tell models apart by class, and take it for granted that each has an entry in `weights`."""

    def store(models, weights, folder):
        if accelerator.is_main_process:
            for model in models:
                assert type(model) is Net
                save_file({key: value.cpu() for key, value in weights.pop().items()}, f"{folder}/net.safetensors")

    def restore(models, folder):
        model = models.pop()
        assert type(model) is Net
        model.load_state_dict(load_file(f"{folder}/net.safetensors"))

    accelerator.register_save_state_pre_hook(store)
    accelerator.register_load_state_pre_hook(restore)


def assert_resumes(job, path, step, hooks=False):
    accelerator, model, opt = start(job, hooks)
    accelerator.load_state(path)
    job.run(model, opt, range(step, 4), backward=accelerator.backward)
    job.assert_weights(model, train_alone(Net, 2, adamw, steps=4))
    accelerator.free_memory()


@on_ranks(2, ["ddp"], ["cpu", "sim"], fresh=True, hooks=[False, True])
def test_the_main_rank_saves_alone_under_ddp(job, hooks):
    accelerator, model, opt = start(job, hooks)
    for step in range(3):
        job.run(model, opt, [step], backward=accelerator.backward)
        if accelerator.is_main_process:
            barriers = sw.world().control.barriers
            assert (accelerator.save_state(job.folder / f"step-{step + 1}") / "shardwright.json").is_file()
            assert sw.world().control.barriers == barriers
    job.assert_weights(model, train_alone(Net, 2, adamw))
    assert_resumes(job, job.folder / "step-2", 2, hooks)
    job.options["engine"] = "fsdp"
    job.shards_weights = True
    assert_resumes(job, job.folder / "step-2", 2)


@pytest.mark.sampled(1)
@on_ranks(2, ["zero2", "zero1", "fairscale2"], ["sim", "cpu"], fresh=True)
def test_with_hooks_it_does_where_only_optimizer_state_is_sharded(job):
    accelerator, model, opt = start(job, hooks=True)
    for step in range(3):
        job.run(model, opt, [step], backward=accelerator.backward)
        if step and accelerator.is_main_process:
            accelerator.save_state(job.folder / f"step-{step + 1}")
    assert (job.folder / "step-2/shardwright.json").is_file()  # since the step after it
    job.assert_weights(model, train_alone(Net, 2, adamw))
    with torch.no_grad():
        for param in model.parameters():
            param.zero_()
    accelerator.wait_for_everyone()
    assert (job.folder / "step-3/shardwright.json").is_file()
    accelerator.free_memory()
    assert_resumes(job, job.folder / "step-2", 2, hooks=True)
    assert_resumes(job, job.folder / "step-3", 3)  # from the weights that the checkpoint itself holds


@on_ranks(2, ["zero2"], ["cpu"], fresh=True)
def test_only_a_script_with_hooks_pays_a_barrier_a_step_and_all_its_ranks_may_call(job):
    for hooks in (False, True):
        accelerator, model, opt = start(job, hooks)
        job.run(model, opt, [0, 1], backward=accelerator.backward)
        barriers = sw.world().control.barriers
        job.run(model, opt, [2], backward=accelerator.backward)  # no audit falls on this step
        assert sw.world().control.barriers - barriers == hooks
        assert (accelerator.save_state(job.folder / str(hooks)) / "shardwright.json").is_file()
        accelerator.free_memory()
        assert_resumes(job, job.folder / str(hooks), 3, hooks)


@on_ranks(2, ["ddp"], fresh=True, late=[0, 1])
def test_each_rank_that_calls_gets_its_own_state_back_however_late_it_is(job, late):
    accelerator, model, opt = start(job)
    accelerator.register_for_checkpointing(note := Note(f"rank {job.rank}"))
    torch.manual_seed(10 + job.rank)
    time.sleep(0.3 * (job.rank == late))
    assert (accelerator.save_state(job.folder) / "shardwright.json").is_file()
    drawn, note.text = torch.rand(3), ""
    accelerator.load_state(job.folder)
    assert (note.text, torch.rand(3).tolist()) == (f"rank {job.rank}", drawn.tolist())

    job.run(model, opt, [0], backward=accelerator.backward)
    note.text = "later"
    if accelerator.is_main_process:
        accelerator.save_state(job.folder)
    torch.manual_seed(20)
    note.text, before = "", torch.get_rng_state()
    accelerator.load_state(job.folder)
    assert note.text == "later"  # and not what rank 1 had added to the earlier one
    assert torch.equal(torch.get_rng_state(), before) == (job.rank == 1)

    accelerator.save_state(job.folder)
    accelerator.wait_for_everyone()
    assert len(os.listdir(job.folder / "rank-00001")) == 1


@on_ranks(2, ["ddp"], ["cpu"], fresh=True)
def test_a_failure_on_the_main_rank_reaches_the_ranks_that_called(job):
    accelerator, _, _ = start(job)
    accelerator.register_for_checkpointing(Note(print if accelerator.is_main_process else ""))
    with refusal("text"):
        accelerator.save_state(job.folder)
    accelerator.wait_for_everyone()


@on_ranks(2, ["fsdp", "zero2", "ddp"], ["cpu"], fresh=True)
def test_where_accelerate_needs_every_rank_one_alone_is_told_so(job):
    project = utils.ProjectConfiguration(str(job.folder), automatic_checkpoint_naming=job.engine == "ddp")
    accelerator, _, _ = start(job, project_config=project)
    if accelerator.is_main_process:
        with refusal("Every rank must call save_state()", "is_main_process"):
            accelerator.save_state(job.folder)
    else:
        with refusal("rank 0 is at save_state()"):
            accelerator.wait_for_everyone()
    assert (accelerator.save_state(job.folder) / "shardwright.json").is_file()


@on_ranks(2, ["fsdp", "zero3"], fresh=True)
def test_with_sharded_weights_hooks_get_no_weights_to_save_and_no_models_to_load(job):
    (accelerator, model, opt), seen = start(job), []
    accelerator.register_save_state_pre_hook(lambda models, weights, _: seen.append((models, weights)))
    accelerator.register_load_state_pre_hook(lambda models, _: seen.append((models, torch.rand(1).shape)))
    accelerator.save_state(job.folder)
    drawn = torch.rand(3)
    job.run(model, opt, [0], backward=accelerator.backward)
    accelerator.load_state(job.folder)
    assert seen == [([accelerator.unwrap_model(model)], []), ([], (1,))]
    assert torch.equal(torch.rand(3), drawn)
    job.assert_weights(model, job.build_alone(Net))


@on_ranks(2, ["zero2"], fresh=True)
def test_deepspeeds_keywords_choose_what_is_loaded(job):
    accelerator, model, opt = start(job)
    schedule = accelerator.prepare(torch.optim.lr_scheduler.ConstantLR(opt, 1.0))
    accelerator.register_for_checkpointing(note := Note("saved"))
    accelerator.save_state(job.folder, exclude_frozen_parameters=True)
    job.run(model, opt, [0], backward=accelerator.backward)
    schedule.step()
    for keywords, expected in [
        ({"load_module_only": True}, (1, 2)),
        ({"load_optimizer_states": False}, (1, 0)),
        ({}, (0, 0)),
    ]:
        note.text = ""
        accelerator.load_state(job.folder, **keywords)
        assert (opt.optimizer.steps, schedule.state_dict()["last_epoch"], note.text) == (*expected, "saved")
        job.assert_weights(model, job.build_alone(Net))


def save_alone(job):
    accelerator, model, opt = start(job)
    job.run(model, opt, [0, 1], backward=accelerator.backward)
    if accelerator.is_main_process:
        accelerator.save_state(job.folder)


def load_model(job):
    model = job.build_alone(Net)
    sw.load(job.folder, model)
    torch.testing.assert_close(model.state_dict(), train_alone(Net, 2, adamw, steps=2).state_dict())


def test_such_a_checkpoint_opens_in_one_process(tmp_path):
    run_on_ranks(save_alone, 2, "ddp", "cpu", tmp_path, fresh=True)
    run_on_ranks(load_model, 1, "single", "cpu", tmp_path)


@pytest.mark.slow
def test_a_save_that_waits_for_the_ranks_to_meet_is_written_when_the_script_ends(tmp_path):
    pytest.importorskip("deepspeed")
    shardwright("launch", "--nproc", 2, "--device", "cpu", ROOT / "tests/scripts/saves_last.py", tmp_path)
    run_on_ranks(load_momentum, 1, "single", "cpu", tmp_path)


def load_momentum(job):
    model = torch.nn.Linear(4, 4)
    sw.load(job.folder, model, opt := torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
    momenta = [opt.state[param]["momentum_buffer"].tolist() for param in model.parameters()]
    assert momenta == [[[1.5] * 4] * 4, [1.0] * 4]  # the mean of the ranks' gradients


@on_ranks(2, ["ddp", "fsdp"], ["cpu"], fresh=True)
def test_a_seedable_sampler_that_is_told_the_epoch_resumes_in_the_same_order(job):
    def start():
        torch.manual_seed(0)
        loading = utils.DataLoaderConfiguration(use_seedable_sampler=True)
        accelerator, model = sw.Accelerator(**job.options, dataloader_config=loading), job.build(Net)
        shuffled = torch.utils.data.DataLoader(torch.arange(24), 2, shuffle=True)
        return accelerator, *accelerator.prepare(model, adamw(model), shuffled)

    accelerator, _model, _opt, loader = start()
    order = []
    for epoch in range(3):
        loader.set_epoch(epoch)
        for batch in loader:
            order.append(batch.tolist())
            if len(order) == 8:  # the second batch of the second epoch
                accelerator.save_state(job.folder / "state")
    assert order[:6] != order[6:12] != order[12:]

    accelerator, _model, _opt, loader = start()
    accelerator.load_state(job.folder / "state")
    rest = []
    for epoch, skipped in [(1, 2), (2, 0)]:
        loader.set_epoch(epoch)
        rest += [batch.tolist() for batch in accelerator.skip_first_batches(loader, skipped)]
    assert rest == order[8:]
