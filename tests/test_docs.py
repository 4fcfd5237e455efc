"""The code, commands, links and tables of the README and the manual are true."""

import os
import re
import shlex

import pytest
import torch
from torch import nn

import shardwright as sw
from harness import ALL, on_ranks, refusal, run_on_ranks, sgd
from harness.programs import ROOT
from shardwright import cli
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
    run_on_ranks(run_code, 1 if "Trainer" in code else 2, "ddp", "cpu", tmp_path, fresh=True, code=code)


@pytest.mark.parametrize("code", blocks("bash"))
def test_the_commands_exist(code):
    for program, command, *rest in (shlex.split(line, comments=True) for line in code.splitlines()):
        if program == "shardwright":
            parser = cli.parser_for(command)
            parser.parse_args(cli._split_at_script(parser, rest)[0])
        else:
            assert program == "pip" or f"\n{command}:" in (ROOT / "Makefile").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / path).exists(), path
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in (page.parent / path).read_text().lower()


def test_every_option_and_name_is_listed_and_every_message_is_ours():
    assert [row["option"].strip("`") for row in rows("options.md", "## Options\n")] == list(sw.options.schema.NAMES)
    assert sorted(re.match(r"`(\w+)", row["name"])[1] for row in rows("options.md", "## Public")) == sorted(sw.__all__)
    source = "".join(file.read_text() for file in ROOT.glob("src/**/*.py"))
    assert [row for row in rows("errors.md", "## Our") if row["message"].split("`")[1] not in source] == []


def with_part(part):
    model = plain.Wide()
    model.part = part
    return model


def capabilities():
    import bitsandbytes as bnb

    def optimizing(kind):
        return {"optimizer": lambda model: kind([weight for weight in model.parameters() if weight.dim() == 2])}

    return {
        "SGD, AdamW": [optimizing(torch.optim.SGD), optimizing(torch.optim.AdamW)],
        "GaLore": [{"optimizer": real.galore}],
        "Adafactor, Muon": [optimizing(torch.optim.Adafactor), optimizing(torch.optim.Muon)],
        "8-bit optimizers": [optimizing(bnb.optim.AdamW8bit)],
        "L-BFGS": [optimizing(torch.optim.LBFGS)],
        "quantized weights": [{"make": lambda: with_part(bnb.nn.Linear4bit(64, 64, bias=False))}],
        "sparse gradients": [{"make": lambda: with_part(nn.Embedding(3, 3, sparse=True))}],
        "float64 weights": [{"make": lambda: plain.Wide().double()}],
        "`find_unused`": [{"find_unused": True}],
        '`offload="optimizer"`': [{"offload": "optimizer"}],
        '`offload="all"`': [{"offload": "all"}],
        "`shard_size`": [{"shard_size": 1}],
        "`comm_hook`": [{"comm_hook": "fp16"}],
    }


@on_ranks(2, ALL, ["cpu"])
def test_the_engine_table(job):
    table, cases = rows("engines.md", "## What each"), capabilities()
    assert [row[""] for row in table] == list(cases)
    for row in table:
        for case in cases[row[""]]:
            if row[job.engine] == "yes":
                job.start(**{"make": plain.Wide, **case})
            else:
                assert row["why not"]
                with refusal("cannot run this", "These can: engine="):
                    job.start(**{"make": plain.Wide, **case})
