"""`shardwright check`: a script's first steps in one process, and on several ranks with each engine."""

import argparse
import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from shardwright.cli.flags import add_drop_in, add_script, given_options
from shardwright.cli.sharing import Devices, find_sharing
from shardwright.distributed.layout import Layout
from shardwright.distributed.sharding import FlatShard
from shardwright.engines import ENGINES
from shardwright.errors import ShardwrightError, suggest
from shardwright.options import values
from shardwright.options.layout import LAYOUT_OPTIONS
from shardwright.options.sources import PREFIX

_GRACE = 15  # seconds for the launcher to end its ranks after a timeout
# An engine's bare name stands for its default stage, which comes first in ENGINES.
_NAMED = {each.engine: each for each in reversed(ENGINES) if not each.one_process}
_NAMED |= {f"{each.engine}:{each.stage}": each for each in ENGINES if each.stage}
_NAMED |= {f"zero{each.stage}": each for each in ENGINES if each.optim_sharding is FlatShard}
_FLAGS = {  # each takes one value: its default, and its help
    "--engines": (None, "with commas, such as ddp,fsdp,deepspeed:3 (default: all that are installed)"),
    "--nproc": ("2", "ranks (default: 2)"),
    "--steps": ("3", "optimizer steps to compare (default: 3)"),
    "--timeout": ("900", "seconds that one run may take (default: 900)"),
}
_SWITCHES = ("--drop-in", "-h", "--help")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, (default, text) in _FLAGS.items():
        parser.add_argument(flag, default=default, help=text)
    for name in LAYOUT_OPTIONS:
        parser.add_argument(f"--{name.replace('_', '-')}", metavar="N", help="as for launch, before the script's name")
    add_drop_in(parser)
    add_script(parser, "followed by its own arguments, after `--` if they look like these flags")
    parser.set_defaults(parse=_parse)


def _parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """Also takes our flags from right after the script, up to a `--` or another word that is not ours."""
    chosen = parser.parse_args(_join_engines(words))
    while (rest := chosen.script_arguments) and rest[0].partition("=")[0] in (*_FLAGS, *_SWITCHES):
        count = 2 if rest[0] in _FLAGS else 1
        parser.parse_args([*rest[:count], "--", chosen.script, *rest[count:]], chosen)
    if rest[:1] == ["--"]:
        del rest[0]
    return chosen


def _join_engines(words: list[str]) -> list[str]:
    """`--engines ddp fsdp` is `--engines ddp,fsdp`."""
    joined: list[str] = []
    for word in words:
        if joined[-2:-1] == ["--engines"] and word in _NAMED and "--" not in joined:
            joined[-1] += f",{word}"
        else:
            joined.append(word)
    return joined


def run(chosen: argparse.Namespace) -> int:
    if not os.path.isfile(chosen.script):
        raise ShardwrightError(f"there is no script {chosen.script}.", "Check the path.")
    usable = [t.engine for t in ENGINES if not t.one_process and (not t.package or importlib.util.find_spec(t.package))]
    names = (chosen.engines or ",".join(dict.fromkeys(usable))).replace(",", " ").split()
    for name in names:
        if name not in _NAMED:
            raise ShardwrightError(f"there is no engine {name!r} to check.", suggest(name, sorted(_NAMED)))
    ranks, timeout = values.count("--nproc", chosen.nproc), values.seconds("--timeout", chosen.timeout)
    job: dict[str, Any] = {
        "argv": [chosen.script, *chosen.script_arguments],
        "ranks": ranks,
        "drop_in": chosen.drop_in,
        "steps": values.count("--steps", chosen.steps),
    }

    os.environ.update({PREFIX + name.upper(): text for name, text in given_options(chosen).items()})

    with tempfile.TemporaryDirectory(prefix="shardwright-") as folder:
        print(f"{'one process':<20}", end="", flush=True)
        oracle = _run(Path(folder), {**job, "engine": None}, 1, timeout)
        if oracle["verdict"] != "equal" or not oracle["steps"]:
            print(oracle.get("detail") or "the script took no step with a prepared optimizer; nothing can be compared")
            return 2
        layout = Layout(**oracle["layout"])
        sharing_batches = f" with {layout}" if layout.group_size > 1 else ""
        print(f"{oracle['steps']} steps, on the micro-batches of {ranks} ranks{sharing_batches}, with dropout off")
        if layout.group_size > 1 and not chosen.engines:  # the others would only refuse
            names = [name for name in names if _NAMED[name].supported_options.issuperset(LAYOUT_OPTIONS)]
        if oracle["devices"] and (devices := Devices(**oracle["devices"])).count < ranks:
            sharing = find_sharing(devices)
            job["shared"] = asdict(sharing.devices)
            print(f"{f'{ranks} ranks':<20}share {devices.count} × {devices.type} {sharing.describe()}")
        verdicts, notes = [], [*oracle["doubts"], *oracle["notes"]]
        job |= {"steps": oracle["steps"], "reads_size": oracle["reads_size"], "has_doubts": bool(oracle["doubts"])}
        for capabilities in map(_NAMED.__getitem__, names):
            print(f"{capabilities.label:<20}", end="", flush=True)
            settings = {"engine": capabilities.engine, "stage": capabilities.stage}
            result = _run(Path(folder), job | settings, ranks, timeout)
            verdicts.append(
                "inconclusive" if result["verdict"] == "differs" and oracle["doubts"] else result["verdict"]
            )
            print(f"{verdicts[-1]:<14}{result.get('detail', '')}".rstrip(), flush=True)
            notes += result.get("notes", [])
    if "differs" in verdicts:
        notes += oracle["hints"]
    for note in dict.fromkeys(notes):
        print(f"note: {note}")
    return int(any(verdict != "equal" for verdict in verdicts))


def _run(folder: Path, job: dict[str, Any], ranks: int, timeout: float) -> dict[str, Any]:
    (folder / "job.json").write_text(json.dumps(job))
    equal, fault = folder / "equal.json", folder / "fault.json"
    equal.unlink(missing_ok=True)
    fault.unlink(missing_ok=True)
    shutil.rmtree(folder / "saved", ignore_errors=True)
    launch = ["-m", "shardwright", "launch", "--nproc", str(ranks)] if job["engine"] else []
    command = [sys.executable, *launch, "-m", "shardwright.cli.rehearsal", str(folder)]
    errors = folder / "stderr"
    with errors.open("w") as log, subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=log) as process:
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired:
            return {"verdict": "failed", "detail": f"it did not finish in {timeout:g} s (--timeout)"}
        finally:
            if job["engine"]:
                _interrupt(process)
            process.kill()
    if fault.exists():
        return json.loads(fault.read_text())
    if equal.exists() and process.returncode == 0:  # another rank may have failed after the main one was done
        return json.loads(equal.read_text())
    lines = errors.read_text(errors="replace").strip().splitlines()
    return {"verdict": "failed", "detail": "\n    ".join(["the script ended with:", *lines[-8:]])}


def _interrupt(launcher: subprocess.Popen[bytes]) -> None:
    """Has a launcher that still runs end its ranks. Only on Linux do they end with one that is killed."""
    launcher.send_signal(signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        launcher.wait(_GRACE)
