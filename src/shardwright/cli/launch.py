"""`shardwright launch`: a front on `torch.distributed.run` that ends with the first failure's own error."""

import argparse
import json
import os
import signal
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from torch.distributed.elastic.multiprocessing.api import SignalException

from shardwright.cli.agent import Agent
from shardwright.cli.attempts import Attempt, Nodes
from shardwright.cli.failures import Evidence, Report
from shardwright.cli.flags import add_drop_in, add_option_flags, add_script, given_options
from shardwright.cli.nodes import Shape, shape_of
from shardwright.distributed.addresses import loopback_interface
from shardwright.distributed.device import usable_cores
from shardwright.distributed.launcher import STOP_SIGNALS, in_slurm_step
from shardwright.engines import ENGINES
from shardwright.errors import ShardwrightError
from shardwright.options import values
from shardwright.options.config import LAUNCHED_FROM, read_config
from shardwright.options.layout import LAYOUT_OPTIONS
from shardwright.options.reading import Reading
from shardwright.options.sources import PREFIX

_PREEMPTED = 128 + signal.SIGTERM


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nproc", help="ranks on this node (default: one for each visible device)")
    parser.add_argument("--nnodes", help="nodes in the job (default: 1, or those of the srun step)")
    parser.add_argument("--node-rank", help="this node's number, from 0 (default: SLURM's, or by arrival)")
    parser.add_argument("--rdzv-endpoint", metavar="HOST:PORT", help="node 0, where the nodes meet")
    parser.add_argument("--max-restarts", default="0", help="times to start all ranks again after a failure")
    parser.add_argument("-m", "--module", action="store_true", help="run the script as `python -m` does")
    add_drop_in(parser)
    add_option_flags(parser)
    add_script(parser, "followed by its own arguments, which are passed on untouched")


def run(chosen: argparse.Namespace) -> int:
    if not chosen.module and not os.path.isfile(chosen.script):
        raise ShardwrightError(f"there is no script {chosen.script}.", "Our own flags go before the script's name.")
    options = given_options(chosen)
    config = options.get("config") or os.environ.get(f"{PREFIX}CONFIG")
    reading = read_config(config) if config else None
    if config:
        options["config"] = os.environ[LAUNCHED_FROM] = os.path.abspath(os.path.expanduser(config))
    of_launcher = reading.launch if reading else {}
    if "gpu_ids" in of_launcher and of_launcher["gpu_ids"].text != "all":
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", of_launcher["gpu_ids"].text.strip("[]").replace("'", ""))
    device = options.get("device") or os.environ.get(f"{PREFIX}DEVICE") or (reading and reading.options.get("device"))
    shape = shape_of(chosen, of_launcher, str(device), os.environ)
    restarts = values.size("--max-restarts", chosen.max_restarts)

    os.environ.update({PREFIX + name.upper(): text for name, text in options.items()})
    os.environ.setdefault("OMP_NUM_THREADS", str(max(usable_cores() // shape.nproc, 1)))
    if shape.nnodes == 1 and (name := loopback_interface()):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", name)
    job = {"argv": [chosen.script, *chosen.script_arguments], "module": chosen.module, "drop_in": chosen.drop_in}
    job |= _requests(options, reading)
    try:
        report = _Launcher(shape, job, restarts).run()
    except SignalException as error:
        return 128 + error.sigval
    if report.status:
        print(f"\nshardwright: {report.account}", file=sys.stderr)
    elif report.preempted and _must_be_started_again(shape):
        print(f"shardwright: stopped on a signal. Exit status {_PREEMPTED} asks for a new start.", file=sys.stderr)
        return _PREEMPTED
    return report.status


def _requests(flags: dict[str, str], reading: Reading | None) -> dict[str, object]:
    """Returns what is lost on a script that never reads its options: the flags, and an engine that shards."""
    configured = reading.options if reading else {}
    engine = values.engine("engine", os.environ.get(f"{PREFIX}ENGINE") or configured.get("engine", "auto"))
    shards = any(each.engine == engine and each.shards_optimizer for each in ENGINES)
    sizes = (os.environ.get(PREFIX + name.upper()) or configured.get(name, 1) for name in LAYOUT_OPTIONS)
    if engine == "auto" and any(str(size) != "1" for size in sizes):
        engine, shards = "fsdp", True
    asked = [f"--{name.replace('_', '-')}" for name in flags if name != "config"]
    if configured:
        asked.append(f"the options in {flags['config']}")
    return {"asked": asked, "sharding_engine": engine if shards else None}


def _must_be_started_again(shape: Shape) -> bool:
    """Whether a pre-empted job's launchers must not exit with 0.

    A scheduler that restarts nodes one by one, as Kubernetes does, would take those that were not pre-empted for
    finished, and the others' replacements would wait for them. SLURM requeues a whole job, whatever its status.
    """
    return "JOB_COMPLETION_INDEX" in os.environ or (shape.nnodes > 1 and not in_slurm_step(os.environ))


class _Launcher:
    """Runs attempts on this node until one succeeds or no restart is left."""

    def __init__(self, shape: Shape, job: dict[str, object], restarts: int) -> None:
        self.shape, self.restarts = shape, restarts
        self.job = {**job, "restarts": restarts}  # what `rank.py` is told
        self.signals: list[int] = []
        # A scheduler's warning goes to the ranks, which may save first, and not to the agent, which would kill them.
        for number in STOP_SIGNALS:
            signal.signal(number, lambda number, _frame: self.signals.append(number))

    def run(self) -> Report:
        nodes, number = Nodes(self.shape, self._raise_if_signalled), 0
        while True:
            try:
                attempt = nodes.join(number)
            except ShardwrightError:
                raise
            except RuntimeError as error:
                raise nodes.lost(error) from error
            report = self._wait_out(attempt) if attempt.late else self._take_part(nodes, attempt, number)
            if not report.status or report.final or number == self.restarts:
                return report
            number += 1
            print(f"shardwright: {report.account}\nshardwright: restart {number} of {self.restarts}.", file=sys.stderr)

    def _raise_if_signalled(self) -> None:
        """Ends a launcher that is waiting, and so has no ranks to pass the signal to."""
        if self.signals:
            raise SignalException("stopped while waiting for the other nodes", signal.SIGTERM)

    def _wait_out(self, attempt: Attempt) -> Report:
        """Waits for the end of an attempt that began without this launcher."""
        if attempt.is_spare:
            return attempt.conclude(Report(), self._raise_if_signalled)
        account = f"node {attempt.node} was replaced, or two launchers were given --node-rank {attempt.node}."
        return attempt.conclude(Report(status=1, account=account, evidence=Evidence.CAUSE), self._raise_if_signalled)

    def _take_part(self, nodes: Nodes, attempt: Attempt, number: int) -> Report:
        shape = self.shape
        host = f"[{shape.host}]" if ":" in shape.host else shape.host
        flags = [f"--nproc-per-node={shape.nproc}", f"--nnodes={shape.nnodes}", f"--node-rank={attempt.node}"]
        flags += [f"--master-addr={host}", f"--master-port={nodes.store.port}"]
        flags += ["--max-restarts=0", "--rdzv-conf=timeout=60"]  # all nodes are known to be ready
        with tempfile.TemporaryDirectory(prefix="shardwright-") as name:
            folder = Path(name)
            # Not as arguments, in which torchrun would substitute `${local_rank}`.
            (folder / "job.json").write_text(json.dumps({**self.job, "attempt": number}))
            try:
                own = Agent(folder, self.signals, lambda: attempt.failed).run(flags)
            except SignalException as error:
                account = f"the launcher of node {attempt.node} got {error.sigval.name}."
                attempt.conclude(Report(128 + error.sigval, account, Evidence.CAUSE, final=True))
                raise
            except (RuntimeError, OSError) as error:
                own = Report(status=2, account=str(nodes.lost(error)), evidence=Evidence.ECHO)
            preempted = (folder / "told-to-stop").exists() or signal.SIGTERM in self.signals
        return attempt.conclude(replace(own, final=own.final or preempted or bool(self.signals), preempted=preempted))
