"""Hooks into the agent of `torch.distributed.run`, which starts one node's ranks and polls them. It offers none."""

import inspect
import signal
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from torch.distributed.elastic.agent.server.api import SimpleElasticAgent
from torch.distributed.elastic.multiprocessing.api import PContext, SubprocessContext

from shardwright._compat.probes import require, require_attributes


@dataclass(frozen=True, kw_only=True)
class LocalRanks:
    """The processes that the agent has started."""

    processes: dict[int, subprocess.Popen]  # by local rank
    close: Callable[[], None]  # ends them all


def _ranks_of(context: SubprocessContext) -> LocalRanks:
    processes = {rank: handler.proc for rank, handler in context.subprocess_handlers.items()}
    return LocalRanks(processes=processes, close=context.close)


@contextmanager
def supervised(
    *, before_poll: Callable[[LocalRanks], None], before_close: Callable[[LocalRanks], None], grace: int
) -> Iterator[None]:
    """Inside the block, an agent calls back before each poll of its ranks and before it ends them.

    It leaves `grace` seconds between SIGTERM and SIGKILL. And it does not wait for the other nodes' agents at the end,
    where it would not hear of their failure.
    """
    wait, close = PContext.wait, PContext.close

    def hooked_wait(context: SubprocessContext, timeout: float = -1, period: float = 1) -> object:
        before_poll(_ranks_of(context))
        return wait(context, timeout, period)

    def hooked_close(context: SubprocessContext, death_sig: signal.Signals | None = None, timeout: int = 0) -> None:
        before_close(_ranks_of(context))
        close(context, death_sig, grace)

    with ExitStack() as stack:
        for owner, name, hook in (
            (PContext, "wait", hooked_wait),
            (PContext, "close", hooked_close),
            (SimpleElasticAgent, "_exit_barrier", lambda _: None),
        ):
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, hook)
        yield


def check() -> None:
    require_attributes(SimpleElasticAgent, "_exit_barrier")
    for name, arguments in (("wait", ["self", "timeout", "period"]), ("close", ["self", "death_sig", "timeout"])):
        method = getattr(PContext, name)
        require(getattr(SubprocessContext, name) is method, f"SubprocessContext inherits {name}")
        require(list(inspect.signature(method).parameters) == arguments, f"PContext.{name} takes {arguments}")
