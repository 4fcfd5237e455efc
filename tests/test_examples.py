"""The demo and the recipes, with their pretrained weights, on two ranks."""

import json
import os
import re
import signal
from pydoc_data.topics import topics

import psutil
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.utils import parameters_to_vector

from harness.programs import ROOT, SHARDWRIGHT, finish, python, run, started, until
from harness.ranks import require

pytestmark = [pytest.mark.slow, pytest.mark.long]
transformers = pytest.importorskip("transformers")
LAUNCH, EXAMPLES = (*SHARDWRIGHT, "launch", "--nproc", 2), ROOT / "examples"
DEMO = EXAMPLES / "demo.py"


def losses(done):
    return {int(step): float(loss) for step, loss in re.findall(r"step +(\d+).*held-out loss (\S+)", done.stdout)}


def peaks(done):
    """The predicted and the measured one, in MiB."""
    (found,) = re.findall(r"([\d,]+) MiB predicted, ([\d,]+) MiB (?:measured|resident \(on a CPU)", done.stdout)
    return [int(size.replace(",", "")) for size in found]


def reported(done, *steps, beside=0):
    """Checks the bar's lines, and that the prediction is `prepare`'s own, plus what other models hold `beside` it."""
    lines = re.findall(r"^step (\d+)/\d+ \|[# ]{20}\| \S+, loss [\d.]+, [\d,.]+ tokens/s$", done.stdout, re.M)
    assert tuple(map(int, lines)) == steps and "\x1b" not in done.stdout, done.stdout
    size, unit = re.findall(r"a peak of ([\d.]+) ([MG])iB", done.stderr)[-1]
    planned, rounding = (float(size) * 1024, 52) if unit == "G" else (float(size), 2)
    predicted, measured = peaks(done)
    assert predicted == pytest.approx(planned + beside, abs=rounding) and measured > 0.9 * predicted
    return losses(done)


def kill_a_rank_after(job, checkpoint):
    until((checkpoint / "shardwright.json").exists, 200)
    os.kill(psutil.Process(job.pid).children()[-1].pid, signal.SIGKILL)


def test_the_demo_is_killed_resumed_on_another_engine_and_rank_count_and_exported(tmp_path):
    with started(*LAUNCH, "--engine", "deepspeed", DEMO, tmp_path) as job:
        kill_a_rank_after(job, tmp_path / "step-4")
        before = losses(finish(job, check=False))
    done = python(DEMO, tmp_path, env={"OMP_NUM_THREADS": 2, "SHARDWRIGHT_ENGINE": "fsdp"}, timeout=400)
    after = reported(done, 5, 8, 12, 16)
    assert list(after) == [4, 8, 12, 16] and before[0] > after[4] > after[16]
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned").config.n_layer == 6


def test_a_language_model_learns_the_users_file(tmp_path):
    lines = (json.dumps({"text": f"Item {n} of the ledger is filed under {'ab' * (n % 3)}c."}) for n in range(20))
    (tmp_path / "data.jsonl").write_text("\r\n".join(lines) + "\r\n\r\n", "utf-8-sig")
    flags = ("--data", tmp_path / "data.jsonl", "--out", tmp_path / "run", "--held-out", 3, "--steps", 2)
    found = reported(run(*LAUNCH, EXAMPLES / "language_model.py", *flags, timeout=600), 1, 2)
    assert found[2] < found[0]
    assert str(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/tuned").dtype) == "torch.bfloat16"


def test_on_an_accelerator_the_measured_peak_is_the_predicted_one(tmp_path):
    require("sim")
    (tmp_path / "sitecustomize.py").write_text("import simgpu")
    paths = os.pathsep.join(map(str, (tmp_path, ROOT / "tests", ROOT / "src")))
    command = (EXAMPLES / "captioner.py", "--out", tmp_path / "run", "--steps", 2)
    env = {"PYTHONPATH": paths, "USE_HUB_KERNELS": 0}  # transformers' hub kernels refuse an unknown device type
    done = run(*LAUNCH, "--engine", "fsdp", *command, env=env)
    reported(done, 1, 2)
    predicted, measured = peaks(done)
    assert "MiB measured" in done.stdout and predicted == pytest.approx(measured, rel=0.1)


def test_the_captioner_learns_and_resumes(tmp_path):
    command = (EXAMPLES / "captioner.py", "--out", tmp_path, "--steps")
    first, second = reported(run(*LAUNCH, "--engine", "fsdp", *command, 3), 1, 3), reported(python(*command, 4), 4)
    assert first[3] < first[0] and second[3] == pytest.approx(first[3], abs=1e-3)
    assert "projector.weight" in load_file(tmp_path / "tuned/model.safetensors")


def test_dpo_learns_the_preference(tmp_path):
    reference = 81_912_576 * 4 / 2 / 2**20  # distilgpt2 in fp32, on two ranks
    found = reported(run(*LAUNCH, EXAMPLES / "dpo.py", "--out", tmp_path, "--steps", 3), 1, 3, beside=reference)
    assert found[3] < found[0] == pytest.approx(0.6931, abs=1e-4)
    assert all("lora_" in key for key in load_file(tmp_path / "adapter/adapter_model.safetensors"))


def test_qlora_learns_and_leaves_a_merged_model_that_has_learned_the_same(tmp_path):
    pytest.importorskip("bitsandbytes")
    flags = ("--out", tmp_path, "--steps", 2, "--lr", 2e-3, "--length", 16, "--held-out", 1)
    found = reported(run(*LAUNCH, EXAMPLES / "qlora.py", *flags, timeout=600), 1, 2)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    text = next(part for topic in topics.values() for part in topic.split("\n\n") if len(part) > 200)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")
    tokens = tokenizer(text, return_tensors="pt").input_ids[:, :16]
    loss = merged(tokens, labels=tokens).loss.item()
    assert found[2] < found[0] and abs(loss - found[2]) < abs(loss - found[0]), (found, loss)


def test_galore_survives_a_kill(tmp_path):
    flags = ("--out", tmp_path, "--steps", 4, "--save-every", 2)
    with started(*LAUNCH, "--max-restarts", 1, EXAMPLES / "galore.py", *flags) as job:
        kill_a_rank_after(job, tmp_path / "step-2")
        done = finish(job)
    assert "shardwright: loaded" in done.stderr and reported(done, 1, 3, 4)[4] < losses(done)[0]
    assert (tmp_path / "tuned/config.json").exists()


def test_trls_sft_trainer_learns_and_resumes_on_another_engine_and_rank_count(tmp_path):
    pytest.importorskip("trl")
    command = (EXAMPLES / "sft.py", "--out", tmp_path, "--length", 32, "--save-every", 2, "--steps")
    first, second = reported(run(*LAUNCH, "--engine", "fsdp", *command, 2), 1, 2), reported(python(*command, 3), 3)
    assert first[2] < first[0] and list(second) == [2, 3] and second[2] == pytest.approx(first[2], abs=1e-3)
    assert all("lora_" in key for key in load_file(tmp_path / "adapter/adapter_model.safetensors"))


def test_packed_documents_split_between_two_ranks_train_as_each_does_alone_in_one_process(tmp_path):
    name, chapters = "HuggingFaceTB/SmolLM2-135M-Instruct", [text for text in topics.values() if len(text) > 1000]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    lengths = (250, 101, 63, 88)  # the first fills the held-out sequence, and the others the one that is trained on
    texts = [tokenizer.decode(tokenizer(text).input_ids[:n]) for text, n in zip(chapters, lengths, strict=False)]
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.txt").write_text(text, "utf-8-sig", newline="\r\n")
    flags = ("--data", tmp_path, "--out", tmp_path / "run", "--length", 256, "--steps", 2, "--precision", "fp32")
    found = reported(run(*LAUNCH, EXAMPLES / "long_context.py", *flags, timeout=600), 1, 2)

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    opt, start = torch.optim.AdamW(model.parameters(), lr=5e-5), parameters_to_vector(model.parameters()).detach()
    held_out, *documents = (torch.tensor([[*tokenizer(text).input_ids, tokenizer.eos_token_id]]) for text in texts)
    targets = sum(tokens.numel() - 1 for tokens in documents)
    for _ in range(2):
        sum(model(tokens, labels=tokens).loss * (tokens.numel() - 1) / targets for tokens in documents).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        opt.step()
        opt.zero_grad()
    assert found[2] == pytest.approx(model(held_out, labels=held_out).loss.item(), abs=2e-4)
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/tuned")
    ours, expected = (parameters_to_vector(each.parameters()).detach() for each in (tuned, model))
    assert (ours - expected).norm() < 1e-3 * (expected - start).norm()
