"""`prepare`, and the two calls that run a part of its pipeline."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardwright.engines import ENGINES
from shardwright.errors import ShardwrightError
from shardwright.normalization.apply import apply_plan
from shardwright.normalization.place import stage
from shardwright.normalization.state import follow_parameters
from shardwright.options import NORMALIZE_OPTIONS, Options, resolve, values
from shardwright.planning.agree import agree
from shardwright.planning.plan import Plan
from shardwright.planning.planner import make_plan
from shardwright.runtime.world import World, world_alone, world_on
from shardwright.training.arguments import Arguments
from shardwright.training.assemble import announce, check_engine, rebind_all, wrap


def prepare(*objects: Any, **settings: Any) -> Any:
    """Makes models, optimizers, loaders and schedulers ready for this job, and returns them in the order given.

    It raises on every rank or on none, and changes nothing until nothing more can be refused.
    """
    return prepare_with(objects, settings, {})


def prepare_with(objects: Sequence[Any], settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> Any:
    options, here = _start(settings, defaults)
    with here.peers.together("prepare()"):
        given = Arguments(objects, "prepare")
        plan = make_plan(given.surveys(options), given.optimizers, options, here, ENGINES)
        given.refuse_changes(plan, settings)
    agree(plan, given.described(options), given.optimizers, here.peers)
    check_engine(plan, given, here)
    staged = [stage(model, plan, here) for model in plan.models]

    given.forget_copies()
    apply_plan(plan, staged, given.optimizers, here)
    wrap(plan, staged, here)
    rebind_all(given, plan, settings, here)
    announce(plan, here)
    return given.returned()


def normalize(*objects: Any, **settings: Any) -> Any:
    """Registers, casts and places models and optimizers, in place. It wraps nothing and starts no process group."""
    options, given = resolve(settings), Arguments(objects, "normalize")
    if others := sorted(settings.keys() - set(NORMALIZE_OPTIONS)):
        raise ShardwrightError(f"normalize() wraps nothing, so it has no use for {others[0]}=.", "Use prepare().")
    if given.loaders or given.schedulers:
        raise ShardwrightError("normalize() takes models and optimizers only.", "Use prepare() for the others.")
    options = Options(engine="single", **{name: getattr(options, name) for name in NORMALIZE_OPTIONS})
    alone = world_alone(options.device)
    here = replace(alone, rank=0, size=1)
    plan = make_plan(given.surveys(options), given.optimizers, options, here, ENGINES, must_fit=False)
    staged = [stage(model, plan, here) for model in plan.models]

    apply_plan(plan, staged, given.optimizers, here)
    for optimizer in given.optimizers:
        follow_parameters(optimizer)
        optimizer.register_load_state_dict_post_hook(follow_parameters)
    announce(plan, alone, "normalized")
    return given.returned()


def explain(*objects: Any, world_size: int | None = None, **settings: Any) -> Plan:
    """What `prepare` would do, on `world_size` ranks if that is given. It changes nothing."""
    options, given = resolve(settings), Arguments(objects, "explain")
    if given.earlier:
        raise ShardwrightError("explain() was given something that is prepared already.", "Call it before prepare().")
    here = world_alone(options.device, None if world_size is None else values.count("world_size", world_size))
    return make_plan(given.surveys(options), given.optimizers, options, here, ENGINES, must_fit=False)


def _start(settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> tuple[Options, World]:
    """A rank whose options are wrong still joins the others, to tell them."""
    try:
        options = resolve(settings, defaults)
    except ShardwrightError as error:
        on_cpu = str(settings.get("device")) == "cpu"
        world_on("cpu" if on_cpu else "auto", None).peers.meet("prepare()", failure=error)
        raise
    return options, world_on(options.device, options.timeout)
