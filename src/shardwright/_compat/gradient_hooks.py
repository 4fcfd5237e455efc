"""The two tables in which a leaf tensor keeps its gradient hooks, and a table that hides hooks from autograd.

`register_hook` and `register_post_accumulate_grad_hook` assign to a table, and a handle deletes from it, both through
Python. Autograd reads the dict underneath, so it never calls a hook that a subclass has put elsewhere.
"""

from collections.abc import Callable
from typing import Any

import torch

from shardwright._compat.autograd import accumulator_of
from shardwright._compat.probes import require
from shardwright._compat.subclasses import subclasses_disabled

Hook = Callable[[torch.Tensor], Any]
Hooks = dict[int, Hook]  # by their handles' ids, in the order of registration

ON_GRADIENT, POST_ACCUMULATE = KINDS = range(2)
_ATTRIBUTES = ("_backward_hooks", "_post_accumulate_grad_hooks")
_DISPATCHER = -1  # no handle has this id


class Table(dict[int, Hook]):
    """Keeps hooks in `diverted`. Until `on_register` is set, new ones are an engine's own, and autograd calls them."""

    def __init__(self, diverted: Hooks) -> None:
        self.diverted = diverted
        self.on_register: Callable[[Hook], None] | None = None

    def __setitem__(self, key: int, hook: Hook) -> None:
        if self.on_register is None:
            super().__setitem__(key, hook)
        else:
            self.diverted[key] = hook
            self.on_register(hook)

    def __contains__(self, key: object) -> bool:
        return key in self.diverted or super().__contains__(key)

    def __delitem__(self, key: int) -> None:
        if self.diverted.pop(key, None) is None:
            super().__delitem__(key)

    def dispatch_to(self, dispatcher: Hook) -> None:
        """Has autograd call this, before an engine's own hooks."""
        others = {key: hook for key, hook in self.items() if key != _DISPATCHER}
        self.clear()
        self.update({_DISPATCHER: dispatcher, **others})


def divert(tensor: torch.Tensor, kind: int, into: Hooks | None = None) -> Table:
    """Returns the tensor's `Table` for `into`, which by default is its old dict, since old handles refer to that."""
    with subclasses_disabled():
        old = getattr(tensor, _ATTRIBUTES[kind])
        if into is None:
            into = old.diverted if isinstance(old, Table) else {} if old is None else old
            table = Table(into)
        else:
            table = old if isinstance(old, Table) and old.diverted is into else Table(into)
        setattr(tensor, _ATTRIBUTES[kind], table)  # also an old one, as in `reconnect`
    return table


def hooks_of(tensor: torch.Tensor, kind: int) -> Hooks:
    """Returns the dict from which the handles of a plain tensor's hooks delete."""
    return getattr(tensor, _ATTRIBUTES[kind]) or {}


def reconnect(tensor: torch.Tensor) -> None:
    """Tells autograd of the tensor's hooks again, which it forgets when the tensor's contents are swapped."""
    with subclasses_disabled():
        for name in _ATTRIBUTES:
            if (hooks := getattr(tensor, name)) is not None:
                setattr(tensor, name, hooks)


def will_accumulate(node: torch.autograd.graph.Node) -> bool:
    """Whether the running pass adds to `.grad` through a leaf's node, which `torch.autograd.grad` does not."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # its answer for a leaf whose gradient is returned
        return False


def check() -> None:
    leaf, seen = torch.ones(1, device="cpu", requires_grad=True), list[bool]()
    node, early = accumulator_of(leaf), leaf.register_hook(torch.neg)
    tables = [divert(leaf, kind) for kind in KINDS]
    for table in tables:
        table.on_register = lambda _: None
    late = leaf.register_post_accumulate_grad_hook(lambda _: seen.clear())
    tables[ON_GRADIENT].dispatch_to(lambda _: seen.append(will_accumulate(node)))
    with torch.inference_mode(False), torch.enable_grad():
        leaf.sum().backward()
        torch.autograd.grad(leaf.sum(), leaf)
    require(leaf.grad is not None and leaf.grad.item() == 1 and seen, "autograd calls no diverted hook")
    require(seen == [True, False], "a hook can tell backward() from autograd.grad()")
    require(all(len(table.diverted) == 1 for table in tables), "hooks are registered by assigning to a table")
    early.remove()
    late.remove()
    require(not any(table.diverted for table in tables), "a handle deletes from the dict that it was made for")
