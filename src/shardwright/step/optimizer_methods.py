"""Runs an optimizer's other methods, such as a schedule-free one's `train()` and `eval()`, on the tensors of its step.

Such a method may edit the weights from the state, and the state may be shaped for other tensors than the model's. So at
its first look at a group's parameters or at the state, the optimizer is given those tensors. A method that looks at
neither makes no exchange, and one rank may call it alone.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Protocol

from torch.optim import Optimizer

from shardwright.distributed.batch_groups import fsdp_only
from shardwright.errors import ShardwrightError
from shardwright.planning.optimizers import OptimizerRequirements
from shardwright.planning.trial import alike, isolated
from shardwright.step.owners import Owners

# Under ZeRO and fairscale the model has plain tensors, on which any other method keeps working.
_MODES = ("train", "eval")
_PLAIN = (bool, int, float, str, type(None))


class Steps(Protocol):
    """What a method needs of `Stepper`."""

    optimizer: Optimizer
    owners: Owners
    swaps: bool
    exposed: bool
    call: "MethodCall | None"
    tried_methods: set[str]

    def expose_for_method(self, stack: ExitStack, name: str) -> None: ...


@functools.cache
def follow_methods(prepared: type, kind: type) -> None:
    """Wraps, in the class of prepared optimizers, the public methods that their own class adds to torch's."""
    for name in dir(kind):
        method = inspect.getattr_static(kind, name)
        if inspect.isfunction(method) and name[0] != "_" and not hasattr(Optimizer, name):
            setattr(prepared, name, _followed(name, kind))


def _followed(name: str, kind: type) -> Callable[..., Any]:
    @functools.wraps(getattr(kind, name))
    def followed(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        stepper: Steps = vars(optimizer)["_stepper"]
        method = getattr(kind, name)
        if stepper.exposed or stepper.call or not (stepper.owners or (stepper.swaps and name in _MODES)):
            return method(optimizer, *args, **kwargs)
        call = MethodCall(stepper, name, args, kwargs)
        with call.running():
            result = method(optimizer, *args, **kwargs)
        if isinstance(result, AbstractContextManager) and inspect.isgeneratorfunction(inspect.unwrap(method)):
            return _FollowedContext(result, call)
        return stepper.owners.with_parameters(result, name)

    return followed


class _FollowedContext(AbstractContextManager[Any]):
    """The result of a `@contextmanager` method, whose code runs at both ends of the script's block."""

    def __init__(self, context: AbstractContextManager[Any], call: "MethodCall") -> None:
        self.context, self.call = context, call

    def __enter__(self) -> Any:
        with self.call.running():
            return self.context.__enter__()

    def __exit__(self, *error: Any) -> bool | None:
        with self.call.running():
            if self.call.has_exposed:  # it may have kept the tensors that it saw on entering
                self.call.expose()
            return self.context.__exit__(*error)


class MethodCall:
    """One call of such a method."""

    def __init__(self, stepper: Steps, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.stepper, self.name, self.args, self.kwargs = stepper, name, args, kwargs
        self.stack = ExitStack()  # ends the watch, or once that has fired, the exposure
        self.is_watching = self.has_exposed = False

    @contextmanager
    def running(self) -> Iterator[None]:
        self.stepper.call = self
        try:
            with self.stack:
                self.watch()
                yield
        finally:
            self.stepper.call = None

    def watch(self) -> None:
        self.stack.enter_context(self._watching())

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """Without `state` among its attributes, the optimizer's class is asked for it, and calls `expose`."""
        optimizer = self.stepper.optimizer
        groups, state = list(optimizer.param_groups), vars(optimizer).pop("state")
        members = [group["params"] for group in groups]
        for group in groups:
            group["params"] = _Watched(group, self)
        self.is_watching = True
        try:
            yield
        finally:
            self.is_watching = False
            vars(optimizer).setdefault("state", state)
            for group, params in zip(groups, members, strict=True):
                params[:] = list.copy(group["params"])  # the method may have added some
                group["params"] = params

    def expose(self) -> None:
        if self.is_watching:
            self.stack.close()
            self._require_separable()
            self.stepper.expose_for_method(self.stack, self.name)
            self.has_exposed = True

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Gives the model's parameters back for a call that the method makes to `step()` or the like."""
        self.stack.close()
        self.stepper.call = None
        yield
        self.stepper.call = self
        self.watch()

    def _require_separable(self) -> None:
        stepper, arguments = self.stepper, (*self.args, *self.kwargs.values())
        optimizer = stepper.optimizer
        if any(map(callable, arguments)):
            why = "is given a closure, which would run the model without the method's edits"
        elif self.name in stepper.tried_methods or not all(isinstance(each, _PLAIN) for each in arguments):
            return
        elif any(self._is_coupled(each) for each in stepper.owners.requirements.values()):
            why = "must see all weights: its edit of one tensor depends on the others"
        else:
            stepper.tried_methods.add(self.name)
            return
        raise ShardwrightError(
            f"{type(optimizer).__name__}.{self.name}() {why}, and each rank steps only some of the tensors.",
            "Use engine='ddp'.",
            fsdp_only(next(iter(stepper.owners.slots)).engine.mesh),
        )

    def _is_coupled(self, requirements: OptimizerRequirements) -> bool:
        """Calls the method on twins, with and without a neighbour. One that raises there shows nothing."""
        trial, results = replace(requirements.trials[0], long=False), []
        try:
            for neighbour in ("after", None):
                outcome = trial.run(self.stepper.optimizer, neighbour=neighbour)
                with isolated():
                    getattr(outcome.twin, self.name)(*self.args, **self.kwargs)
                subject = outcome.weights[0]
                results.append([each.detach().flatten().cpu() for each in (subject, subject.grad) if each is not None])
        except Exception:
            return False
        return not alike(results[0], results[1])


class _Watched(list[Any]):
    """Stands as a group's parameters until one of them is asked for."""

    def __init__(self, group: dict[str, Any], call: MethodCall) -> None:
        super().__init__(group["params"])
        self.group, self.call = group, call

    def _exposed(self) -> list[Any]:
        self.call.expose()
        return self.group["params"]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._exposed())

    def __reversed__(self) -> Iterator[Any]:
        return reversed(self._exposed())

    def __getitem__(self, index: Any) -> Any:
        return self._exposed()[index]
