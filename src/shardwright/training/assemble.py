"""The last stages of `prepare`: wrap the models, then rebind everything that depends on them."""

from collections.abc import Collection

from shardwright.engines import engine_class
from shardwright.engines.base import Engine
from shardwright.engines.boundary import install
from shardwright.log import logger, warn
from shardwright.normalization.place import Staged
from shardwright.normalization.wrappers import device_of
from shardwright.planning.plan import Plan
from shardwright.planning.report import summary
from shardwright.runtime import rng
from shardwright.runtime.peers import digest
from shardwright.runtime.world import World
from shardwright.training.arguments import Arguments
from shardwright.training.changes import start_engine
from shardwright.training.loader import prepare_loader
from shardwright.training.rebind import check_optimizer, rebind
from shardwright.training.scheduler import prepare_scheduler
from shardwright.training.unprepared import guard_other_optimizers


def check_engine(plan: Plan, given: Arguments, here: World) -> None:
    """What only the running engine can refuse."""
    if plan.models:
        with here.peers.together("prepare()"):
            kind = engine_class(plan.traits)
        kind.check(plan, given.optimizers, here)
    for optimizer in given.optimizers:
        check_optimizer(optimizer, here)


def wrap(plan: Plan, staged: list[Staged], here: World) -> None:
    for model, values in zip(plan.models, staged, strict=True):
        mapped = model.keeps_device_map
        device = device_of(model.survey.root) if mapped else here.device
        has_weights = any(tensor.found.kind == "parameter" for tensor in model.tensors)
        engine = start_engine(engine_class(plan.traits) if has_weights else Engine, model, plan, values, here)
        install(engine, model.compute, device, moves_inputs=not mapped)
        guard_other_optimizers()


def rebind_all(given: Arguments, plan: Plan, named: Collection[str], here: World) -> None:
    for loader in given.loaders:
        trains = bool(given.optimizers) and loader is given.loaders[0]
        given.results[id(loader)] = prepare_loader(loader, here, plan.options.shard_data, trains)
    loaders = [given.results[id(loader)] for loader in given.loaders]
    for optimizer in given.optimizers:
        rebind(optimizer, plan.options, set(named), here, loaders)
    for scheduler in given.schedulers:
        prepare_scheduler(scheduler)


def announce(plan: Plan, here: World, instead_of_engine: str = "") -> None:
    if not plan.models:
        return
    streams = rng.capture(here.device)
    low, high = here.peers.meet("prepare()", digest(streams.get(here.device.type, streams["torch"]).tolist()))
    if here.is_main:
        same = "\n  note        all ranks would draw the same dropout and noise; sw.seed(n) gives each its own"
        logger.info("shardwright: %s%s", summary(plan, instead_of_engine), same * (low == high and here.peers.size > 1))
        for warning in (warning for model in plan.models for warning in model.warnings):
            warn(warning)
