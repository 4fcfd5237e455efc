"""Sorts the objects of one call by kind, and sets aside those that are prepared already."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from shardwright.data import loader_facts
from shardwright.distributed.batch_groups import fsdp_only
from shardwright.engines.base import param_info_of
from shardwright.engines.boundary import boundary_of, engine_of, uninstall
from shardwright.errors import ShardwrightError
from shardwright.options import Options
from shardwright.options.schema import STEP_OPTIONS
from shardwright.paths import display_path, matcher
from shardwright.planning.plan import Plan
from shardwright.planning.survey import PREPARED, Survey, survey
from shardwright.step.optimizer import stepper_of
from shardwright.step.scheduler import is_scheduler
from shardwright.transforms.wrappers import model_to_prepare

_OF_THE_CALL = ("timeout", "shard_data", "config")


class Arguments:
    """The objects of one call. `results` holds what is returned for each, by its id."""

    def __init__(self, objects: Sequence[Any], call: str) -> None:
        self.objects = objects
        self.models: list[nn.Module] = []
        self.optimizers: list[Optimizer] = []
        self.loaders: list[DataLoader[Any]] = []
        self.schedulers: list[Any] = []
        self.earlier: list[Any] = []  # models and optimizers that are prepared
        self.results: dict[int, Any] = {}
        for number, thing in enumerate(objects):
            if thing is not None and id(thing) not in self.results:
                self.results[id(thing)] = thing
                self._sort(thing, f"argument {number + 1} of {call}()")

    def _sort(self, thing: Any, where: str) -> None:
        if isinstance(thing, nn.Module) and engine_of(thing):
            self.earlier.append(thing)
        elif isinstance(thing, nn.Module):
            self.results[id(thing)] = model_to_prepare(thing)
            if not any(model is self.results[id(thing)] for model in self.models):
                self.models.append(self.results[id(thing)])
        elif isinstance(thing, Optimizer):
            (self.earlier if stepper_of(thing) else self.optimizers).append(thing)
        elif isinstance(thing, DataLoader):
            self.loaders.append(thing)
        elif is_scheduler(thing):
            self.schedulers.append(thing)
        else:
            raise ShardwrightError(
                f"{where} is a {type(thing).__name__}.",
                "Pass models, optimizers, DataLoaders and schedulers, each as an argument of its own.",
            )

    def surveys(self, options: Options) -> list[Survey]:
        if len(self.models) == 1:
            return [survey(self.models[0], options.hidden)]
        # A path need only be in one of the models.
        plain = [survey(model, {}) for model in self.models]
        homes = {p: [s for s in plain if any(map(matcher(p), s.fqns))] or plain for p in options.hidden}
        hidden = [{p: what for p, what in options.hidden.items() if each in homes[p]} for each in plain]
        return [survey(each.root, mine) if mine else each for each, mine in zip(plain, hidden, strict=True)]

    def described(self, options: Options) -> list[str]:
        def describe(thing: Any) -> str:
            if isinstance(thing, DataLoader):
                return loader_facts(thing, options.shard_data)
            return "a model" if isinstance(thing, nn.Module) else f"a {type(thing).__name__}"

        return list(map(describe, self.objects))

    def refuse_changes(self, plan: Plan, given: Collection[str]) -> None:
        """Preparing twice is harmless, but cannot change what the first time did."""
        options = plan.options
        for thing in self.earlier:
            stepper, engine = stepper_of(thing), engine_of(thing) if isinstance(thing, nn.Module) else None
            if engine:
                before, names = engine.options, set(given) - {*_OF_THE_CALL, *(STEP_OPTIONS if self.optimizers else ())}
                names -= {"engine"} if options.engine in ("auto", engine.capabilities.engine) else set()
                names -= set(given) if self.models else set()  # they are meant for the new models
            else:
                assert stepper is not None
                before, names = stepper.window.options, set(given) & set(STEP_OPTIONS)
            for name in sorted(names):
                if getattr(before, name) != getattr(options, name):
                    raise ShardwrightError(
                        f"this {type(thing).__name__} was prepared with {name}={getattr(before, name)!r}, "
                        f"and cannot be prepared again with {name}={getattr(options, name)!r}.",
                        "Give the option the first time, or build a new one.",
                    )
        for info in (info for model in plan.models for info in model.tensors):
            earlier = param_info_of(info.tensor)
            if earlier is None:
                continue
            where, engine = display_path(info.path), earlier.engine
            if PREPARED not in vars(engine.module):
                raise ShardwrightError(
                    f"the optimizer that holds {where} was prepared before its model.",
                    "Prepare them together, or the model first.",
                )
            if (
                engine.capabilities.shards_optimizer
                or plan.capabilities.shards_optimizer
                or info.dtype != earlier.dtype
            ):
                raise ShardwrightError(
                    f"{where} also belongs to a model that is prepared already, and cannot be sharded or cast again.",
                    "Put both models in one nn.Module, or use engine='ddp' and one precision for both.",
                    fsdp_only(engine.mesh) or fsdp_only(plan.mesh),
                )

    def forget_copies(self) -> None:
        """A copy of a prepared model carries the edge of its original, and gets one of its own."""
        for model in self.models:
            if boundary_of(model):
                uninstall(model)

    def returned(self) -> Any:
        results = [self.results.get(id(thing)) for thing in self.objects]
        engines = [engine_of(result) if isinstance(result, nn.Module) else None for result in results]
        results = [engine.prepared if engine else result for engine, result in zip(engines, results, strict=True)]
        return results[0] if len(results) == 1 else tuple(results)
