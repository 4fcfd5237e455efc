"""The code, commands, links and tables of the README and the manual are true."""

import os
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch
from torch import nn

import shardwright as sw
from harness import ALL, adamw, batches_for, on_ranks, refusal, run_on_ranks, sgd
from harness.oracle import loss_of
from harness.programs import ROOT
from shardwright import cli
from shardwright.options.schema import NAMES
from zoo import plain, real

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    found = [(page, re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)) for page in PAGES]
    return [pytest.param(code, id=f"{page.stem}-{i}") for page, codes in found for i, code in enumerate(codes)]


def rows(page, heading):
    table = re.search(r"(^\|.*\n)+", (ROOT / "docs" / page).read_text().partition(heading)[2], re.MULTILINE)[0]
    head, _, *body = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    return [dict(zip(head, cells, strict=True)) for cells in body]


def run_code(job, code):
    import transformers

    os.chdir(job.folder)
    model = job.build(lambda: real.llama(tie_word_embeddings=False))
    opt, dataset = sgd(model), [dict.fromkeys(("input_ids", "labels"), row) for row in torch.randint(50, (20, 7))]
    if "pretrained" in code:
        with sw.world().main_first():
            model.save_pretrained("pretrained")
    names = {"sw": sw, "torch": torch, "model": model, "opt": opt, "dataset": dataset}
    names |= {"loader": torch.utils.data.DataLoader(dataset, 2), "sched": torch.optim.lr_scheduler.LinearLR(opt)}
    for name in ("AutoConfig", "AutoModelForCausalLM", "Trainer", "TrainingArguments"):
        names |= {name: getattr(transformers, name)} if name in code else {}
    exec(code, names)
    if "opt.step()" in code:
        assert getattr(names["opt"], "optimizer", names["opt"]).steps > 0


@pytest.mark.parametrize("code", blocks("python"))
def test_the_code_runs(code, tmp_path):
    run_on_ranks(
        run_code,
        1 if "Trainer" in code and "sw.trainer" not in code else 2,
        "ddp",
        "cpu",
        tmp_path,
        fresh=True,
        code=code,
    )


@pytest.mark.parametrize("code", blocks("bash"))
def test_the_commands_exist(code):
    for program, command, *rest in (shlex.split(line, comments=True) for line in code.splitlines()):
        if program == "shardwright":
            cli.parse(command, rest)
        else:
            assert program == "pip" or f"\n{command}:" in (ROOT / "Makefile").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / path).exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / path).read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_every_option_and_name_is_listed_and_every_message_is_ours():
    assert [row["option"].strip("`") for row in rows("options.md", "## Options\n")] == list(NAMES)
    assert sorted(re.match(r"`(\w+)", row["name"])[1] for row in rows("options.md", "## Public")) == sorted(sw.__all__)
    source = "".join(file.read_text() for file in ROOT.glob("src/**/*.py"))
    assert [row for row in rows("errors.md", "## Our") if row["message"].split("`")[1] not in source] == []


class Quantized(plain.Wide):
    """Gradients must pass through the 4-bit layer to reach the stem."""

    def __init__(self):
        super().__init__()
        self.packed = pytest.importorskip("bitsandbytes").nn.Linear4bit(64, 64, bias=False, quant_type="nf4")
        self.packed.requires_grad_(False).to("cpu")  # which quantizes it

    def features(self, x):
        return self.packed(self.encode(x))


class Sparse(plain.Net):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, plain.WIDTH, sparse=True)

    def features(self, x):
        return self.encode(x + self.table((x[:, 0] > 0).long()))


class Double(plain.Net):
    def __init__(self):
        super().__init__()
        self.double()

    def forward(self, x, y):
        return (self.head(self.encode(x.double())) - y).square().mean() / 4


class Branching(plain.Net):
    """The data decide whether a layer runs, so ranks and steps differ."""

    def __init__(self):
        super().__init__()
        self.branch = nn.Linear(plain.WIDTH, plain.WIDTH)

    def features(self, x):
        return self.encode(self.branch(x) if x[0, 0] > 0 else x)


def on_matrices(kind, **settings):
    return lambda model: kind([weight for weight in model.parameters() if weight.dim() == 2], **settings)


def eight_bit(model):
    return pytest.importorskip("bitsandbytes").optim.AdamW8bit(model.parameters(), 1e-3, eps=1e-3)


def plain_sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


@dataclass
class Case:
    make: Callable = plain.Net
    optimizer: Callable = sgd
    options: dict = field(default_factory=dict)
    tolerance: float = 1e-5


CAPABILITIES = {
    "SGD, AdamW": [Case(), Case(optimizer=adamw)],
    "GaLore": [Case(plain.Wide, real.galore, tolerance=5e-5)],
    "Adafactor, Muon": [
        Case(plain.Wide, on_matrices(torch.optim.Adafactor), tolerance=5e-5),
        Case(plain.Wide, on_matrices(torch.optim.Muon, lr=0.05), tolerance=2e-3),  # it computes in bf16
    ],
    "8-bit optimizers": [Case(plain.Wide, eight_bit, tolerance=2e-4)],
    "L-BFGS": [Case(optimizer=on_matrices(torch.optim.LBFGS, lr=0.1, max_iter=2), tolerance=1e-4)],
    "quantized weights": [Case(Quantized, tolerance=1e-4)],
    "sparse gradients": [Case(Sparse, plain_sgd)],
    "float64 weights": [Case(Double, tolerance=1e-12)],
    "`find_unused`": [Case(Branching, options={"find_unused": True})],
    '`offload="optimizer"`': [Case(optimizer=adamw, options={"offload": "optimizer"})],
    '`offload="all"`': [Case(optimizer=adamw, options={"offload": "all"})],
    "`shard_size`": [Case(options={"shard_size": 1})],
    "[`context_parallel`](context-parallel.md)": [Case(real.llama, options={"context_parallel": 2})],
    "[`tensor_parallel`](tensor-parallel.md)": [Case(real.llama, options={"tensor_parallel": 2})],
    "`reshard`": [Case(options={"reshard": "step"})],
    "`comm_hook`": [Case(options={"comm_hook": "fp16"}, tolerance=5e-4)],
}


def train(model, opt, batches_of):
    """Three steps, each on the mean loss of `batches_of(step)`."""
    for step in range(3):

        def closure(step=step):
            opt.zero_grad()
            loss = torch.stack([loss_of(model(**batch)) for batch in batches_of(step)]).mean()
            loss.backward()
            return loss

        if isinstance(opt, torch.optim.LBFGS):
            opt.step(closure)
        else:
            closure()
            opt.step()


def assert_trains(job, case):
    alone = job.build_alone(case.make)
    model, opt = job.start(case.make, case.optimizer, **case.options)
    start = [weight.detach().clone() for weight in alone.parameters()]
    train(alone, case.optimizer(alone), lambda step: batches_for(alone, step, job.data_size)[0])
    moved = max((weight - before).abs().max() for weight, before in zip(alone.parameters(), start, strict=True))
    assert moved > 10 * case.tolerance, "a model that took no step would pass"
    train(model, opt, lambda step: [job.batch(model, step)])
    job.assert_weights(model, alone, case.tolerance)


def test_every_row_and_column_of_the_engine_table_has_a_case():
    table = rows("engines.md", "## What each")
    assert [row[""] for row in table] == list(CAPABILITIES)
    assert list(table[0]) == ["", *ALL, "why not"]


@on_ranks(2, ALL, ["cpu"], feature=list(CAPABILITIES))
def test_a_yes_in_the_engine_table_trains_as_plain_pytorch_and_a_no_is_refused(job, feature):
    (row,) = (row for row in rows("engines.md", "## What each") if row[""] == feature)
    for case in CAPABILITIES[feature]:
        if row[job.engine] == "yes":
            assert_trains(job, case)
        else:
            assert row[job.engine] == "no" and row["why not"]
            with refusal("cannot run this", "These can: engine="):
                job.start(case.make, case.optimizer, **case.options)
