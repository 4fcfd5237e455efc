"""`shardwright launch`: a front on `torch.distributed.run` that ends with the first failure's own error."""

import argparse
import contextlib
import json
import logging
import os
import re
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from shardwright.cli.flags import add_option_flags, given_options
from shardwright.cli.nodes import Shape, cpu_count, shape_of
from shardwright.errors import ShardwrightError
from shardwright.options import values
from shardwright.options.config import read_config
from shardwright.options.sources import PREFIX
from shardwright.runtime.groups import open_store

_GRACE = 3  # seconds between SIGTERM and SIGKILL for the ranks that are left
_ECHO = re.compile(
    r"Connection (closed|reset)|Broken pipe|Timed out waiting \d+ms|NCCL"
    r"|did not arrive at|a rank left|rank \d+ (failed in|left)"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nproc", help="ranks on this node (default: one for each visible device)")
    parser.add_argument("--nnodes", help="nodes in the job (default: 1, or those of the srun step)")
    parser.add_argument("--node-rank", help="this node's number, from 0 (default: SLURM's, or by arrival)")
    parser.add_argument("--rdzv-endpoint", metavar="HOST:PORT", help="node 0, where the nodes meet")
    parser.add_argument("--max-restarts", default="0", help="times to start all ranks again after a failure")
    parser.add_argument("-m", "--module", action="store_true", help="run the script as `python -m` does")
    add_option_flags(parser)
    parser.add_argument("script", help="followed by its own arguments, which are passed on untouched")
    parser.set_defaults(takes_script=True)


def run(chosen: argparse.Namespace) -> int:
    if not chosen.module and not os.path.isfile(chosen.script):
        raise ShardwrightError(f"there is no script {chosen.script}.", "Our own flags go before the script's name.")
    options = given_options(chosen)
    config = options.get("config") or os.environ.get(f"{PREFIX}CONFIG")
    reading = read_config(config) if config else None
    if config:
        options["config"] = os.path.abspath(os.path.expanduser(config))
    of_launcher = reading.launch if reading else {}
    if "gpu_ids" in of_launcher and of_launcher["gpu_ids"].text != "all":
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", of_launcher["gpu_ids"].text.strip("[]").replace("'", ""))
    device = options.get("device") or os.environ.get(f"{PREFIX}DEVICE") or (reading and reading.options.get("device"))
    shape = shape_of(chosen, of_launcher, str(device), os.environ)
    restarts = values.size("--max-restarts", chosen.max_restarts)

    os.environ.update({PREFIX + name.upper(): text for name, text in options.items()})
    os.environ.setdefault("OMP_NUM_THREADS", str(max(cpu_count() // shape.nproc, 1)))
    with tempfile.TemporaryDirectory(prefix="shardwright-") as name:
        folder = Path(name)
        job = {"argv": [chosen.script, *chosen.script_arguments], "module": chosen.module}
        (folder / "job.json").write_text(json.dumps(job))  # torchrun would substitute `${local_rank}` in arguments
        _pass_on_signals(folder)
        return _run_agent(shape, restarts, folder)


def _pass_on_signals(folder: Path) -> None:
    """A scheduler's warning goes to the ranks, which may save first, and not to the agent, which would kill them."""

    def pass_on(number: int, _frame: Any) -> None:
        (folder / "stopping").touch()
        for file in folder.glob("pid-*"):
            with contextlib.suppress(OSError, ValueError):
                os.waitid(os.P_PID, int(file.read_text()), os.WEXITED | os.WNOHANG | os.WNOWAIT)  # it is our child
                os.kill(int(file.read_text()), number)

    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, pass_on)


def _rendezvous(shape: Shape) -> tuple[list[str], Any]:
    """torchrun's flags, and a store to hold while it runs."""
    if shape.node_rank is None:
        return ["--rdzv-backend=c10d", f"--rdzv-endpoint={shape.host}:{shape.port}", "--rdzv-id=shardwright"], None
    store, port = None, shape.port
    if shape.nnodes == 1:
        for name in (name for _, name in socket.if_nameindex() if re.fullmatch(r"lo0?", name)):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", name)
        try:  # the agent shares this server, instead of opening one on every interface
            store = open_store(shape.host, port, serves=True, timeout=60, multi_tenant=True)
        except OSError as error:
            raise ShardwrightError(f"port {port} is not free ({error}).", "Leave out --rdzv-endpoint.") from error
        port = store.port
    return [f"--node-rank={shape.node_rank}", f"--master-addr={shape.host}", f"--master-port={port}"], store


def _run_agent(shape: Shape, restarts: int, folder: Path) -> int:
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing import api, errors

    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
    # Ranks that listen for `should_stop` outlast SIGTERM, and the agent would wait half a minute for them.
    context: Any = api.PContext
    close = context.close
    closed_at: dict[object, float] = {}  # for each attempt, when the agent began to end its ranks

    def close_soon(self: object, death_sig: signal.Signals | None = None, timeout: int | None = None) -> None:
        closed_at.setdefault(self, time.time())
        close(self, death_sig, _GRACE)

    context.close = close_soon
    meeting, _store = _rendezvous(shape)
    flags = [f"--nproc-per-node={shape.nproc}", f"--nnodes={shape.nnodes}", f"--max-restarts={restarts}", *meeting]
    flags += ["--signals-to-handle=SIGINT,SIGHUP,SIGQUIT", f"--log-dir={folder / 'logs'}"]
    try:
        torchrun.run(torchrun.parse_args([*flags, str(Path(__file__).with_name("rank.py")), str(folder)]))
    except api.SignalException as error:
        return 128 + error.sigval
    except errors.ChildFailedError as error:
        statuses = {rank: failure.exitcode for rank, failure in error.failures.items()}
        status, account = _first_failure(statuses, folder, restarts, max(closed_at.values(), default=time.time()))
        print(f"\nshardwright: {account}", file=sys.stderr)
        return status
    except (RuntimeError, OSError) as error:
        raise ShardwrightError(
            f"the nodes did not meet, or lost each other, at {shape.host}:{shape.port} ({error}).",
            "Start the launcher on every node, and check that they reach that port.",
        ) from error
    return 0


def _notes(folder: Path, pattern: str) -> list[dict[str, Any]]:
    return sorted((json.loads(file.read_text()) for file in folder.glob(pattern)), key=lambda note: note["time"])


def _first_failure(statuses: dict[int, int], folder: Path, attempt: int, closed_at: float) -> tuple[int, str]:
    """Returns the exit status and the cause. Most errors are echoes: a broken connection, or a wait that ran out."""
    notes = _notes(folder, f"failure-{attempt}-*")
    own = [n for n in notes if not n["stall"] and not _ECHO.search(n["text"].strip().rpartition("\n  File ")[2])]
    # A later account only describes the agent's own signals, or a death that it has seen itself.
    stalls = [n for n in (*notes, *_notes(folder, f"stall-{attempt}-*")) if n["stall"] and n["time"] < closed_at]
    if stalls and not any(note["time"] < closed_at for note in own):
        return 1, stalls[0]["stall"]
    silent = {rank: status for rank, status in statuses.items() if all(note["rank"] != rank for note in notes)}
    rank = next((rank for rank, status in silent.items() if status != -signal.SIGTERM), None)
    if own or (notes and rank is None):
        note = (own or notes)[0]
        return max(statuses.get(note["rank"], 1), 1), f"rank {note['rank']} failed first:\n{note['text'].rstrip()}"
    rank = min(silent) if rank is None else rank
    if silent[rank] > 0:
        return silent[rank], f"rank {rank} ended first, with exit status {silent[rank]}."
    memory = " That is often the kernel, when the host runs out of memory." * (silent[rank] == -signal.SIGKILL)
    return 128 - silent[rank], f"rank {rank} was killed by {signal.Signals(-silent[rank]).name}.{memory}"
