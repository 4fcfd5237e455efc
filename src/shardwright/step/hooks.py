"""Which gradient hooks the script has set on a model's parameters, and which of them all ranks have.

- A parameter's hooks of one kind are *shared* if every rank has some. They run once the backward pass has ended, on the
  gradient of the global batch; `hooked_pass.py` does that.
- Otherwise they are *local*, such as a logger's on the main rank. Autograd runs them on this rank's own gradient.

Hooks are noticed when they are registered, so a model without any pays nothing to look for them.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar, Protocol

import torch

from shardwright._compat.gradient_hooks import KINDS, ON_GRADIENT, Hook, Hooks, Table, divert, will_accumulate
from shardwright.distributed.control import ControlChannel, digest
from shardwright.distributed.roll_call import roll_call
from shardwright.engines.base import Engine, ParamInfo, param_info_of
from shardwright.errors import ShardwrightError
from shardwright.nested import is_dtensor, local_tensor
from shardwright.paths import display_path

_HINT = "With gradient hooks on every rank, all ranks must run the same number of backward passes."


class Owner(Protocol):
    """The model's gradient state."""

    def ensure_begun(self) -> object: ...


class ParamHooks:
    """One parameter's hooks, through whichever of the tensors that stand for it they were registered."""

    def __init__(self, registry: "HookRegistry", info: ParamInfo) -> None:
        self.registry, self.info = registry, info
        self.tables = [divert(info.tensor, kind) for kind in KINDS]  # of the tensor that the script has made
        self.by_kind: list[Hooks] = [table.diverted for table in self.tables]
        # By the id of each tensor to which autograd gives the gradient.
        self.leaves: dict[int, tuple[torch.autograd.graph.Node, list[Table]]] = {}
        self.shared = [False for _ in KINDS]  # in the running pass
        self.lonely: set[object] = set()  # functions that some rank was found not to register
        self.unannounced: set[object] = set()

    def tables_of(self, tensor: torch.Tensor) -> list[Table]:
        return [divert(tensor, kind, self.by_kind[kind]) for kind in KINDS]

    def listen(self, tables: list[Table]) -> None:
        """Takes the hooks that are registered in these tables from now on."""
        for table in tables:
            # Weakly, since the garbage collector cannot see a cycle that passes through autograd.
            table.on_register = partial(_registered, weakref.ref(self))

    def registered(self, hook: Hook) -> None:
        self.connect()
        self.registry.hooked[self.info] = self
        function = getattr(hook, "__code__", type(hook))
        if not self.registry.compares and function not in self.lonely:
            self.unannounced.add(function)
            self.registry.announce()

    def connect(self) -> None:
        """Has autograd call us, for the hooks that turn out to be local."""
        for key, (_, tables) in self.leaves.items():
            for kind in KINDS:
                if hooks := self.by_kind[kind]:
                    tables[kind].dispatch_to(partial(_dispatch, weakref.ref(self), hooks, kind, key))

    def runs_later(self, kind: int, key: int) -> bool:
        owner = self.registry.owner()
        if owner is None or not will_accumulate(self.leaves[key][0]):
            return False
        owner.ensure_begun()
        return self.shared[kind]

    def transformed(self, gradient: torch.Tensor) -> torch.Tensor:
        """Runs the hooks of `register_hook` in order, and checks their results as autograd does."""
        for hook in list(self.by_kind[ON_GRADIENT].values()):
            if (result := hook(gradient)) is None:
                continue
            if not isinstance(result, torch.Tensor) or _describe(result) != _describe(gradient):
                raise ShardwrightError(
                    f"a gradient hook on {display_path(self.info.path)} returned {_describe(result)}.",
                    f"Return None, or {_describe(gradient)} like the gradient that it is given.",
                )
            gradient = result
        return gradient


class HookRegistry:
    """The hooks of one model."""

    with_news: ClassVar["weakref.WeakSet[HookRegistry]"] = weakref.WeakSet()
    has_news: ClassVar[bool] = False  # this rank has hooks, on any model, that the others have not been asked about
    full_roll_calls: ClassVar[int] = 0  # those at which all ranks had

    def __init__(self, engine: Engine, owner: Owner) -> None:
        self.engine, self.owner = engine, weakref.ref(owner)
        self.params: dict[ParamInfo, ParamHooks] = {}
        self.hooked: dict[ParamInfo, ParamHooks] = {}  # those that have had a hook since the last look
        self.has_peers = engine.mesh.job.size > 1 and not engine.capabilities.one_process
        self.compares = False  # all ranks had hooks in the last pass, so they compare them in the next
        self.roll_calls_seen = HookRegistry.full_roll_calls
        self.wrapping = False

    @contextmanager
    def taking_over(self, tensors: Iterable[ParamInfo]) -> Iterator[None]:
        """Surrounds `Engine.wrap`. Hooks that are set inside the block are the engine's own, and are left alone."""
        self.wrapping = True
        if not self.engine.capabilities.one_process:  # which needs nothing of ours until its gradients are watched
            infos = [info for info in tensors if info.trains and param_info_of(info.tensor) is None]
            self.params = {info: ParamHooks(self, info) for info in infos}
        yield
        self.wrapping = False
        for hooks in self.params.values():
            self.listen(hooks)

    def listen(self, hooks: ParamHooks) -> None:
        hooks.listen(hooks.tables)  # the script may still hold a parameter that FSDP has replaced
        hooks.listen(hooks.tables_of(hooks.info.tensor))
        for hook in [hook for kind in hooks.by_kind for hook in kind.values()]:
            hooks.registered(hook)

    def add_leaf(self, info: ParamInfo, leaf: torch.Tensor, node: torch.autograd.graph.Node) -> None:
        """Notes a tensor to which autograd gives the parameter's gradient."""
        is_new = info not in self.params
        if is_new:
            self.params[info] = ParamHooks(self, info)
        hooks = self.params[info]
        tables = hooks.tables_of(leaf)
        if not (is_dtensor(leaf) and leaf is info.tensor):
            hooks.leaves[id(leaf)] = node, tables
        if not self.wrapping:
            hooks.listen(tables)
            if is_new:
                self.listen(hooks)
        hooks.connect()

    def drop_leaves(self, info: ParamInfo) -> None:
        """Lets go of the parameter's autograd nodes. Autograd makes a new one only once nothing holds the old."""
        self.params[info].leaves.clear()

    def announce(self) -> None:
        if self.has_peers:
            HookRegistry.has_news = True
            HookRegistry.with_news.add(self)

    def call_roll(self, communicates: bool) -> None:
        """Finds out whether all ranks have set new hooks. Each does that once in a pass, for all models."""
        has_news, HookRegistry.has_news = HookRegistry.has_news, False
        everywhere = roll_call(self.engine.mesh.control, communicates, has_news)
        if not has_news:
            return
        HookRegistry.full_roll_calls += everywhere
        for registry in HookRegistry.with_news:
            for hooks in registry.hooked.values():
                if not everywhere:  # so that a rank which sets the same hook at every step does not wait each time
                    hooks.lonely |= hooks.unannounced
                hooks.unannounced = set()
        HookRegistry.with_news.clear()

    def are_in_use(self) -> bool:
        """Whether this rank has hooks, or must find out with the others whether they have."""
        if self.roll_calls_seen != HookRegistry.full_roll_calls:
            self.roll_calls_seen, self.compares = HookRegistry.full_roll_calls, self.has_peers
        return self.compares or bool(self.hooked)

    def choose_shared(self, is_scaled: bool) -> list[ParamHooks]:
        """Returns the parameters with shared hooks, last first. All ranks call it as a backward pass begins.

        In one process autograd can run every hook itself, unless the pass's gradients are scaled.
        """
        candidates = sorted(self.hooked.values(), key=lambda hooks: -hooks.info.index)
        self.hooked = {hooks.info: hooks for hooks in candidates if any(hooks.by_kind)}
        shared = {_code(hooks, kind) for hooks in candidates for kind in KINDS if hooks.by_kind[kind]}
        if self.compares:
            count = len(KINDS) * len(self.engine.params)
            shared, _ = compare(self.engine.mesh.control, "a backward pass with gradient hooks", shared, count)
            self.compares = bool(shared)
        elif self.has_peers or (self.engine.capabilities.one_process and not is_scaled):
            shared = set()
        for hooks in candidates:
            hooks.shared = [_code(hooks, kind) in shared for kind in KINDS]
        return [hooks for hooks in candidates if any(hooks.shared)]


def compare(control: ControlChannel, place: str, own: set[int], count: int) -> tuple[set[int], set[int]]:
    """Returns the numbers below `count` that all ranks have, and those that any has."""
    low, high = control.barrier(place, digest(sorted(own)), hint=_HINT)
    if low == high:
        return own, own
    found = control.all_max([int((number in own) == present) for present in (True, False) for number in range(count)])
    return {number for number in own if not found[count + number]}, {number for number in range(count) if found[number]}


def _code(hooks: ParamHooks, kind: int) -> int:
    return len(KINDS) * hooks.info.index + kind


def _registered(reference: "weakref.ref[ParamHooks]", hook: Hook) -> None:
    if (hooks := reference()) is not None:
        hooks.registered(hook)


def _dispatch(
    reference: "weakref.ref[ParamHooks]", registered: Hooks, kind: int, key: int, value: torch.Tensor | None
) -> torch.Tensor | None:
    """What autograd calls in place of the script's hooks. `value` is the gradient, or the leaf once it is added."""
    hooks = reference()
    if value is None or not registered or (hooks is not None and hooks.runs_later(kind, key)):
        return None
    if kind == ON_GRADIENT and is_dtensor(value):  # of a split layer, where this rank's own gradient is its part
        from shardwright._compat.dtensor import dtensor_like

        part = _dispatch(reference, registered, kind, key, local_tensor(value))
        return None if part is None else dtensor_like(value, part)
    for hook in list(registered.values()):
        result = hook(value)
        if kind == ON_GRADIENT and result is not None:
            value = result
    return value if kind == ON_GRADIENT else None


def _describe(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return f"a {type(value).__name__}"
    return f"a {value.dtype} tensor of shape {tuple(value.shape)} on {value.device}"
