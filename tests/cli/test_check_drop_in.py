"""`shardwright check --drop-in`, on scripts for stock accelerate and transformers."""

import pytest

from harness.programs import ROOT, shardwright

pytest.importorskip("accelerate")
pytestmark = pytest.mark.slow

# Nine samples leave the ranks uneven, and give each three batches: a full window and a short one.
ACCELERATE = """
import sys, torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from zoo.plain import Net, samples

project = ProjectConfiguration(sys.argv[1], automatic_checkpoint_naming=True, total_limit=1)
accelerator = Accelerator(gradient_accumulation_steps=2, project_config=project)
model = Net()
opt = torch.optim.SGD(model.parameters(), 0.1)
schedule = torch.optim.lr_scheduler.LinearLR(opt, total_iters=4 * accelerator.num_processes)
loader = torch.utils.data.DataLoader(samples(9), 2, shuffle=True)
held_out = torch.utils.data.DataLoader(torch.arange(5), 2)
model, opt, loader, held_out, schedule = accelerator.prepare(model, opt, loader, held_out, schedule)
assert torch.cat([accelerator.gather_for_metrics(batch) for batch in held_out]).tolist() == [0, 1, 2, 3, 4]
for epoch in range(3):
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            opt.step()
            schedule.step()
            opt.zero_grad()
    accelerator.save_state()
"""


def check(tmp_path, script, *flags):
    """Also holds that the script's folder, with the checkpoints of an earlier run, stays as it is."""
    (tmp_path / "train.py").write_text(script)
    for earlier in ("checkpoints/checkpoint_7", "checkpoint-7"):
        (tmp_path / "run" / earlier).mkdir(parents=True, exist_ok=True)
    before = set((tmp_path / "run").rglob("*"))
    words = (*flags, tmp_path / "train.py", tmp_path / "run")
    done = shardwright("check", *words, env={"SHARDWRIGHT_DEVICE": "cpu"}, check=False)
    assert set((tmp_path / "run").rglob("*")) == before
    return done.returncode, done.stdout.splitlines()


def test_an_accelerate_script_that_accumulates_and_scales_its_schedule(tmp_path):
    status, (_, row, note) = check(tmp_path, ACCELERATE, "--drop-in", "--engines", "fsdp")
    assert (status, row.split()) == (0, ["fsdp", "equal"]) and "schedule was not checked" in note


def test_sharded_weights_that_the_main_rank_saves_alone(tmp_path):
    alone = "if accelerator.is_main_process: accelerator.save_model(model, sys.argv[1])"
    script = ACCELERATE.replace("accelerator.save_state()", alone)
    status, (_, ddp, fsdp, _) = check(tmp_path, script, "--drop-in", "--engines", "ddp,fsdp")
    assert status == 1 and ddp.split() == ["ddp", "equal"] and "refused" in fsdp


def test_a_script_that_draws_noise_is_still_run_up_to_its_saves(tmp_path):
    script = ACCELERATE.replace("model(**batch)", "model(**batch) * torch.rand(())")
    script = script.replace("project_config=project", "").replace(
        "accelerator.save_state()", "if accelerator.is_main_process: accelerator.save_state(sys.argv[1])"
    )
    status, (_, ddp, fsdp, *_) = check(tmp_path, script, "--drop-in", "--engines", "ddp,fsdp")
    assert status == 1 and "inconclusive  at step 1," in ddp
    assert "refused" in fsdp and "save_state()" in fsdp


def test_without_the_flag_it_is_told_to_add_it(tmp_path):
    status, (row,) = check(tmp_path, ACCELERATE)
    assert status == 2 and "Add --drop-in" in row


def test_a_trainer_script_whose_last_save_only_ddp_lets_the_main_rank_make_alone(tmp_path):
    pytest.importorskip("transformers")
    script = (ROOT / "tests/scripts/stock_trainer.py").read_text()
    script = script.replace("trainer.save_model(", "trainer.is_world_process_zero() and trainer.save_model(")
    script = script.replace("train_dataset=samples()", "train_dataset=samples()[:13]")  # which leaves the ranks uneven
    status, (first, ddp, fsdp) = check(tmp_path, script, "--drop-in", "--engines", "ddp,fsdp")
    assert status == 1 and "2 steps" in first and ddp.split() == ["ddp", "equal"]
    assert "refused" in fsdp and "save_model" in fsdp


def test_a_trainer_script_whose_loss_ignores_the_count_of_labels(tmp_path):
    pytest.importorskip("transformers")
    script = (ROOT / "tests/scripts/stock_trainer.py").read_text()
    script = script.replace("LlamaForCausalLM", "LlamaForSequenceClassification")
    script = script.replace("vocab_size=16", "vocab_size=16, pad_token_id=0")
    script = script.replace("row.masked_fill(torch.arange(8) <= n % 6, -100)", "n % 2")
    script = script.replace("num_train_epochs=1", "num_train_epochs=1, max_grad_norm=0.0")
    status, (_, ddp, *_) = check(tmp_path, script, "--drop-in", "--engines", "ddp")
    assert status == 0 and ddp.split() == ["ddp", "equal"]
