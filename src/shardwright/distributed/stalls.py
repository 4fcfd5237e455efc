"""Works out from the ranks' statuses which rank waits for which, and writes the report of a stall."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from shardwright.distributed.progress import BACKWARD, FORWARD, PHASES, STEP
from shardwright.errors import ShardwrightError, listing, plural

_STUCK = 2.0  # seconds at one instruction, after which a rank's status is no passing state
_HELD = 4.0  # seconds in one collective, after which a wary barrier takes it to wait for the ranks at the barrier
_MOST_GROUPS = 4  # of each side, in one report
_NAMES = {FORWARD: "a forward pass", BACKWARD: "a backward pass", STEP: "an optimizer step"}
ADVICE = (
    "Every rank must run the same batches, backward passes and steps. Look for an `if` on the rank or on the data, "
    "and at that rank's log. If it is only slow, raise `timeout`."
)


@dataclass(frozen=True)
class RankStatus:
    """What one rank last published about itself. `progress.Tracker` explains the counts."""

    phase: int | None = None  # the innermost; None in the script between them
    barrier: str = ""
    source_line: str = ""  # file:line in the script
    finished: tuple[int, ...] = (0, 0, 0)
    position: tuple[int, ...] = (0, 0, 0)  # by phase: twice those that communicated, and 1 if such a one is open
    turns: int = 0
    arrivals: int = 0
    barriers: int = 0
    blocked: bool = False  # the host is in a barrier or a collective
    gave_up: bool = False  # it has found that it waits for another rank, so its own end is no cause
    gone: str = ""  # how it ended or fell silent, as the predicate of a sentence
    ended: bool = False  # it said so itself
    idle: float = 0  # seconds since it entered or left a phase or barrier
    still: float = 0  # seconds at the same instruction
    heartbeat: int = 0
    interval: float = 0  # seconds to the next heartbeat
    backward: tuple[int, ...] = (-1, 0, 0)


@dataclass(frozen=True)
class StallReport:
    """Says which ranks hold up the job, and where the ranks on both sides are."""

    ranks: list[int]
    headline: str
    lines: list[str]

    def __str__(self) -> str:
        return "\n  ".join([self.headline, *self.lines])

    def attach(self, error: ShardwrightError) -> ShardwrightError:
        """Marks the error as that of a rank that waited, for `shardwright launch`."""
        vars(error)["stall"] = str(self)
        return error


def ranks_text(ranks: list[int]) -> str:
    return f"{plural('rank', len(ranks))} {listing(ranks)}"


def is_ahead(one: RankStatus, other: RankStatus) -> bool:
    """Whether `one` has started collectives that `other` has not. Its device then waits, even if its host does not."""
    if one.barriers != other.barriers:
        return False
    if one.position == other.position:
        return any(position % 2 for position in one.position) and one.turns > other.turns
    return any(ours > theirs for ours, theirs in zip(one.position, other.position, strict=True))


def waits_for(one: RankStatus, other: RankStatus) -> bool:
    if one.barrier:
        return other.arrivals < one.arrivals or bool(other.gone)
    return is_ahead(one, other) or (one.blocked and (not other.blocked or bool(other.barrier or other.gone)))


def never_arrives(waiting: RankStatus, other: RankStatus) -> bool:
    """Whether it is certain that `other` will not come to the barrier that `waiting` is in."""
    if not waiting.barrier or other.arrivals >= waiting.arrivals:
        return False
    if other.ended:
        return True
    if other.gone or other.still < _STUCK or other.barriers != waiting.barriers:
        return False
    if waiting.phase in (FORWARD, BACKWARD) and waiting.position[waiting.phase] % 2:
        went_past = other.position[waiting.phase] > waiting.position[waiting.phase]
        if went_past or (other.position == waiting.position and other.turns > waiting.turns):
            return True  # the barrier is inside a pass, and the other rank is beyond that point of it
    began_more = any((other.position[phase] + 1) // 2 > (waiting.position[phase] + 1) // 2 for phase in PHASES)
    # With asynchronous collectives, a rank that is back in its script may yet come, so it has to be held up itself.
    return began_more and (other.blocked or other.phase is not None)


def is_absent(waiting: RankStatus, other: RankStatus) -> bool:
    """Whether `other` has yet to come to the barrier that `waiting` is in."""
    return other.arrivals < waiting.arrivals


def is_held(status: RankStatus) -> bool:
    """Whether the rank has been in one collective, such as the script's own `dist.barrier()`, for some seconds."""
    return status.blocked and not status.barrier and status.still >= _HELD


def explain_stall(rank: int, statuses: dict[int, RankStatus]) -> StallReport | None:
    """Returns the report of what `rank` waits for, or None if the statuses show no such rank."""
    groups: dict[RankStatus, list[int]] = {}
    for each, status in sorted(statuses.items()):
        groups.setdefault(replace(status, idle=0, still=0, heartbeat=0, interval=0), []).append(each)
    awaited = [state for state, ranks in groups.items() if rank not in ranks and waits_for(statuses[rank], state)]
    if not awaited:
        return None
    causes = [state for state in awaited if not state.gave_up]
    at_fault = [state for state in causes if state.gone]
    at_fault = at_fault or [state for state in causes if not any(waits_for(state, other) for other in groups)]
    named = sorted(each for state in at_fault or awaited for each in groups[state])
    if at_fault:
        headline = f"{ranks_text(named)} held up the job."
    else:
        rest = sorted(statuses.keys() - set(named))
        fewer, more = sorted([named, rest], key=lambda side: (len(side), 0 in side))
        headline = f"{ranks_text(fewer)} fell out of step with {ranks_text(more)}."
    others = [state for state in groups if state not in (at_fault or awaited)]
    shown = [*others[:_MOST_GROUPS], *(at_fault or awaited)[:_MOST_GROUPS]]
    return StallReport(named, headline, [_describe(groups[state], statuses[groups[state][0]]) for state in shown])


def _describe(ranks: list[int], status: RankStatus) -> str:
    place = "in the script" if status.phase is None else f"in {_NAMES[status.phase]}"
    if status.barrier:
        place = f"at {status.barrier}"
    if status.gone:
        doing = f"{status.gone}; last seen {place}"
    else:
        doing = f"{'waiting ' if status.blocked else ''}{place} for {status.idle:.0f} s"
    line = f" ({status.source_line})" if status.source_line else ""
    return f"{ranks_text(ranks)}: {doing}{line}, after {_counts(status.finished)}."


def _counts(finished: Iterable[int]) -> str:
    forward, backward, steps = finished
    return f"{forward} forward and {backward} backward passes and {steps} optimizer {plural('step', steps)}"
