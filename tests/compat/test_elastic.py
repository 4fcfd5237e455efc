"""Canaries for `_compat/elastic.py`, on torchrun's own agent."""

import contextlib
import signal

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from harness import on_ranks
from harness.programs import until
from harness.ranks import free_port
from shardwright._compat.elastic import supervised


@on_ranks(1, ["single"], ["cpu"], fresh=True, timeout=20)  # torch's own grace is 30 s
def test_the_agent_calls_back_and_kills_a_rank_that_ignores_sigterm(job):
    closed = []

    def end_them(ranks):
        until(lambda: len(list(job.folder.glob("ready-*"))) == 2)
        ranks.close()

    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--no-python"]
    script = f"trap '' TERM; touch {job.folder}/ready-$LOCAL_RANK; exec sleep 60"
    with supervised(before_poll=end_them, before_close=closed.append, grace=0), contextlib.suppress(ChildFailedError):
        torchrun.run(torchrun.parse_args([*flags, f"--log-dir={job.folder}", "sh", "-c", script]))
    assert {rank: process.wait(5) for rank, process in closed[0].processes.items()} == dict.fromkeys(
        (0, 1), -signal.SIGKILL
    )
