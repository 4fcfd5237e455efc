"""Which words of a command line are ours, and which are the script's."""

import pytest

from shardwright import cli


@pytest.mark.parametrize(
    ("line", "ours", "theirs"),
    [
        ("launch --nproc 2 t.py --nproc 9 -m", {"nproc": "2", "module": False}, "--nproc 9 -m"),
        ("launch --nproc=2 --compile t.py -- -h --", {"nproc": "2", "compile": True}, "-- -h --"),
        ("launch --no-audit -m t.py -mx -1 - --n", {"audit": False, "module": True}, "-mx -1 - --n"),
        ("launch --nproc 2 -- t.py -- a", {"nproc": "2"}, "-- a"),
        ("check --engines ddp fsdp t.py a", {"engines": "ddp,fsdp"}, "a"),
        (
            "check --nproc 4 t.py --steps=1 --engines ddp zero3",
            {"nproc": "4", "steps": "1", "engines": "ddp,zero3"},
            "",
        ),
        ("check t.py --steps 1 --lr 3 --nproc 4", {"steps": "1", "nproc": "2"}, "--lr 3 --nproc 4"),
        ("check t.py --steps 1 -- --steps 5 --", {"steps": "1"}, "--steps 5 --"),
        ("check t.py --drop-in --steps 1 --lr 3", {"drop_in": True, "steps": "1"}, "--lr 3"),
        ("check t.py -- --steps 5", {"steps": "3"}, "--steps 5"),
    ],
)
def test_the_script_gets_its_own_words_untouched(line, ours, theirs):
    command, *words = line.split()
    chosen = cli.parse(command, words)
    assert (chosen.script, chosen.script_arguments) == ("t.py", theirs.split())
    assert {name: getattr(chosen, name) for name in ours} == ours


@pytest.mark.parametrize(
    ("line", "phrase"),
    [("launch --nproc 2", "script"), ("launch --bogus t.py", "--bogus"), ("check t.py --steps", "one argument")],
)
def test_a_wrong_command_line_is_refused(line, phrase, capsys):
    with pytest.raises(SystemExit):
        cli.main(line.split())
    assert phrase in capsys.readouterr().err.splitlines()[-1]
