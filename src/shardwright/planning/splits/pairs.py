"""Finds attention and feed-forward pairs in a flow: layers whose outputs go nowhere but into one other layer."""

from collections.abc import Iterator
from dataclasses import replace

from shardwright.paths import ancestors, display_path
from shardwright.planning.plan import Region
from shardwright.planning.splits.flow import INPUT, Flow


class Unsplittable(Exception):
    """Says why a pair stays replicated."""


def find_pairs(flow: Flow) -> Iterator[Region]:
    """Yields the pairs in the order of their calls. In a chain of layers they overlap."""
    readers = _readers(flow)
    for row, sources in flow.inputs.items():
        columns = [fqn for fqn in flow.inputs if fqn in sources and fqn not in (row, INPUT) and readers[fqn] == {row}]
        if columns and row != INPUT:
            around = (fqn for fqn in ancestors(row) if all(fqn in ancestors(column) for column in columns))
            yield Region(owner=next(fqn for fqn in around if fqn in flow.calls), columns=tuple(columns), row=row)


def examined(pair: Region, flow: Flow) -> Region:
    """Returns the pair with what the flow tells of it, or raises `Unsplittable`."""
    columns = set(pair.columns)
    if any(len(flow.calls[fqn]) > 1 for fqn in (*pair.columns, pair.row)):
        raise Unsplittable("a layer of the pair is called more than once in a forward pass")
    if not all(flow.calls[fqn][0].args for fqn in (*pair.columns, pair.row)):
        raise Unsplittable("a layer of the pair gets its input by keyword")
    if columns & flow.kept:
        raise Unsplittable("the model returns or keeps values from inside the pair, which must be whole")

    # Whatever else enters the region gets only a rank's share of its gradient.
    entering: set[str] = set()
    for operands in flow.meetings:
        if any(columns & sources for sources in operands):
            entering.update(*(sources for sources in operands if not columns & sources))
    for source in sorted(entering, key=lambda source: (source in flow.params, source)):
        is_read_elsewhere = any(source in sources for fqn, sources in flow.inputs.items() if fqn != pair.row)
        if source not in flow.params or pair.owner not in ancestors(source) or is_read_elsewhere or source in flow.kept:
            raise Unsplittable(f"values from {_name(source, pair)} enter the pair between its layers")
    has_heads = any(sources & columns for sources, _ in flow.head_counts)
    summed = tuple((fqn, None) for fqn in sorted(entering))
    return replace(pair, summed=summed, draws=_draws(pair, flow), has_heads=has_heads)


def undivided_heads(pair: Region, flow: Flow, ranks: int) -> int | None:
    """Returns a number of heads that the pair's code makes, and that the ranks cannot share."""
    counts = [
        shape[-1]
        for sources, shape in flow.head_counts
        if sources & set(pair.columns) and all(size % ranks for size in shape)
    ]
    return max(counts, default=None)


def _readers(flow: Flow) -> dict[str, set[str]]:
    """Returns the layers that each source reaches."""
    readers: dict[str, set[str]] = {}
    for fqn, sources in flow.inputs.items():
        for source in sources:
            readers.setdefault(source, set()).add(fqn)
    return readers


def _name(source: str, pair: Region) -> str:
    if source != INPUT and pair.owner and pair.owner in ancestors(source):
        return source.removeprefix(f"{pair.owner}.")
    return "outside" if source == INPUT or pair.owner else display_path(source)


def _draws(pair: Region, flow: Flow) -> bool:
    """A rank's own random stream is on from the end of each column to the next one, or to the end of the row."""
    columns, is_own = set(pair.columns), False
    on_split: set[bool] = set()
    for event, sources in flow.events:
        if event == "draw":
            if is_own:
                on_split.add(bool(sources & columns))
        elif sources & columns:
            is_own = event == "leave"
        elif event == "leave" and pair.row in sources:
            is_own = False
    if len(on_split) > 1:
        raise Unsplittable("between the pair's layers, dropout acts on both split and replicated values")
    return True in on_split
