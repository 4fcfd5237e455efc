"""`prepare`, and the two calls that run a part of its pipeline. docs/architecture.md follows one call through it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardwright.arguments import Arguments
from shardwright.checkpoint.adapter_edits import guard_adapter_edits
from shardwright.checkpoint.pretrained import guard_saving
from shardwright.data import mesh_for_data, prepare_loader, tie_loaders
from shardwright.distributed import rng
from shardwright.distributed.batch_groups import adopt_layout
from shardwright.distributed.control import digest
from shardwright.distributed.mesh import Mesh
from shardwright.distributed.world import World, world_alone, world_on, world_rank
from shardwright.engines import DDP, ENGINES, SINGLE, engine_class
from shardwright.engines.base import Engine
from shardwright.engines.boundary import install
from shardwright.engines.rewrapping import guard_other_wrappers
from shardwright.errors import ShardwrightError
from shardwright.loading.fresh import check_fresh
from shardwright.loading.place import Staged, stage
from shardwright.log import logger, warn
from shardwright.options import NORMALIZE_OPTIONS, Options, resolve, values
from shardwright.planning.agree import agree
from shardwright.planning.example import Example
from shardwright.planning.plan import Plan
from shardwright.planning.planner import make_plan
from shardwright.planning.report import Explanation, summary
from shardwright.planning.suitability import require_suitable
from shardwright.step import thaw
from shardwright.step.changes import start_engine
from shardwright.step.rebind import check_optimizer, check_outside_tensors, rebind
from shardwright.step.scheduler import prepare_scheduler
from shardwright.step.unprepared import guard_other_optimizers
from shardwright.transforms.apply import apply_plan
from shardwright.transforms.chunked_loss import prove_chunking
from shardwright.transforms.optimizer_state import follow_parameters
from shardwright.transforms.wrappers import device_of
from shardwright.versions import warn_if_untested

_expects_engine = False


def prepare(*objects: Any, example: Any = None, **settings: Any) -> Any:
    """Makes models, optimizers, loaders and schedulers ready for this job. Every rank calls it.

    It raises on every rank or on none, and changes nothing until nothing more can be refused.

    Args:
        *objects: Modules, optimizers, DataLoaders and schedulers, in any order. `None` is passed through.
        example: One micro-batch as the model takes it: a dict is keywords, and a tuple is arguments. A step on it is
            traced, to refuse what will not fit and to settle the options that are "auto".
        **settings: The fields of `Options`, such as `engine`, `precision` and `accumulate`.

    Returns:
        The prepared objects in the order given; a single one is not put in a tuple. Loaders are copies, and the others
        are changed in place. An optimizer gains `will_step`, `stepped`, `steps` and `grad_norm`.

    Example:
        model, opt, loader = sw.prepare(model, opt, loader, engine="fsdp", precision="bf16")
    """
    return prepare_with(objects, settings, {}, None if example is None else Example(example))


def prepare_with(
    objects: Sequence[Any], settings: Mapping[str, Any], defaults: Mapping[str, Any], example: Example | None = None
) -> Any:
    """Runs the pipeline. `defaults` are options that every other source overrides."""
    options, world = start(settings, defaults)
    expect_engine()
    with world.control.propagating_errors("prepare()"):
        if options.parallelism:  # from a config of accelerate's, whose readers are imported only then
            from shardwright.options.parallelism import require_sizes_match

            require_sizes_match(options, world.size)
        given = Arguments(objects, "prepare")
        for optimizer in given.optimizers:
            thaw.thaw_normalized(optimizer)
            thaw.require_thawable(optimizer)
        require_example(options, given.models, example)
        plan = make_plan(given.surveys(options), given.optimizers, options, world, ENGINES, must_fit=example is None)
        given.refuse_changes(plan, settings)
        prove_chunking(plan)
    described = [*given.described(options), *(["an example"] if example is not None else [])]
    agree(plan, described, given.optimizers, world.control)
    postponed = []
    if plan.mesh.batch.size > 1:
        from shardwright.transforms.proof import prove_splits

        postponed = prove_splits(plan, example)
    if example is not None:
        from shardwright.fitting import fitted

        plan = fitted(plan, given.optimizers, example)
    _check_engine(plan, given)
    warn_if_untested(world.is_main)
    data_mesh = mesh_for_data(plan, objects)
    _prepare_loaders(given, plan, data_mesh)
    staged = [stage(model, plan) for model in plan.models]
    changes = summary(plan) if world.is_main else ""

    # Commit. The user's objects change from here on.
    given.forget_copies()
    _transform(plan, staged, given)
    for proof in postponed:
        proof.install()
    _wrap(plan, staged)
    _rebind(given, plan, settings)
    adopt_layout(data_mesh)
    _announce(plan, changes, data_mesh)
    return given.returned()


def normalize(*objects: Any, **settings: Any) -> Any:
    """Registers, casts and places models and optimizers, in place. It wraps nothing and starts no process group.

    Args:
        *objects: Modules and optimizers.
        **settings: Of the options, `device`, `precision`, `dtypes`, `hidden`, `weights`, `fresh`, `blocks`,
            `activation_checkpointing`, `chunked_loss`, `compile` and `config`.

    Returns:
        The same objects, in the order given.

    Example:
        trainer = Trainer(model=sw.normalize(model, precision="bf16"), args=args)
    """
    options, given = resolve(settings), Arguments(objects, "normalize")
    if others := sorted(settings.keys() - set(NORMALIZE_OPTIONS)):
        raise ShardwrightError(f"normalize() wraps nothing, so it has no use for {others[0]}=.", "Use prepare().")
    if given.loaders or given.schedulers:
        raise ShardwrightError("normalize() takes models and optimizers only.", "Use prepare() for the others.")
    require_example(options, given.models, None)
    _warn_of_unused_engine(options)
    options = Options(engine="single", **{name: getattr(options, name) for name in NORMALIZE_OPTIONS})
    for optimizer in given.optimizers:
        thaw.thaw_normalized(optimizer)
    world = world_alone(options.device)
    by_itself = replace(world, rank=0, size=1)
    plan = make_plan(given.surveys(options), given.optimizers, options, by_itself, ENGINES, must_fit=False)
    prove_chunking(plan)
    staged = [stage(model, plan) for model in plan.models]
    changes = summary(plan, "normalized")

    _transform(plan, staged, given)
    for optimizer in given.optimizers:
        follow_parameters(optimizer)
        optimizer.register_load_state_dict_post_hook(follow_parameters)
    _announce(plan, changes, Mesh(world))
    return given.returned()


def explain(*objects: Any, world_size: int | None = None, example: Any = None, **settings: Any) -> Explanation:
    """Works out what `prepare` would do. It changes nothing, and starts no process group.

    Args:
        *objects: What `prepare` would be given. A model may be on the meta device.
        world_size: The number of ranks to plan for. By default, this job's.
        example: One micro-batch as the model takes it. With it, the plan's `memory` has `activations` and `peak`.
        **settings: The options that `prepare` would be given.

    Returns:
        The plan, which prints as a report and has `to_dict()`.

    Example:
        print(sw.explain(model, opt, world_size=8, precision="bf16"))
    """
    options, given = resolve(settings), Arguments(objects, "explain")
    if given.earlier:
        raise ShardwrightError("explain() was given something that is prepared already.", "Call it before prepare().")
    world = world_alone(options.device, None if world_size is None else values.count("world_size", world_size))
    require_example(options, given.models, example)
    plan = make_plan(given.surveys(options), given.optimizers, options, world, ENGINES, must_fit=False)
    check_fresh(plan)
    if example is not None:
        from shardwright.fitting import forecast

        plan = forecast(plan, given.optimizers, Example(example))
    return Explanation(plan)


def require_example(options: Options, models: Sequence[Any], example: Any) -> None:
    if options.activation_checkpointing == "auto" and models and example is None:
        raise ShardwrightError(
            "activation_checkpointing='auto' goes by the peak of a step, and there is no example to trace one on.",
            "Give prepare() or trainer() a micro-batch as example=, or use activation_checkpointing=True.",
        )


def start(settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> tuple[Options, World]:
    """Reads the options and joins the job. A rank whose options are wrong still joins the others, to tell them."""
    try:
        options = resolve(settings, defaults)
    except ShardwrightError as error:
        on_cpu = str(settings.get("device")) == "cpu"
        world_on("cpu" if on_cpu else "auto", None).control.barrier("prepare()", failure=error)
        raise
    return options, world_on(options.device, options.timeout)


def expect_engine() -> None:
    """Notes that the program has a way to use the engine that the launcher asks for."""
    global _expects_engine
    _expects_engine = True


def _warn_of_unused_engine(options: Options) -> None:
    """A stock Trainer would run plain DDP. It does follow `accelerate launch`, whose choice is left out."""
    asked = resolve({"config": options.config, "max_grad_norm": None}, {"engine": "auto"}).engine
    if asked not in ("auto", SINGLE.engine, DDP.engine) and not _expects_engine and world_rank() == 0:
        warn(
            f"engine={asked!r} was asked for, but normalize() starts no engine, and neither does a stock Trainer. "
            "Use sw.trainer(Trainer) or sw.prepare(), or start the script with `shardwright launch --drop-in`."
        )


def _check_engine(plan: Plan, given: Arguments) -> None:
    """Refuses what takes the engine's library or the other ranks to find out."""
    if plan.models:
        with plan.mesh.control.propagating_errors("prepare()"):
            kind = engine_class(plan.capabilities)
        kind.check(plan.mesh)
    trained = {id(info.tensor): info for model in plan.models for info in model.tensors if info.trains}
    planned = {id(info.tensor) for model in plan.models for info in model.tensors}
    planned.update(*(model.survey.untied for model in plan.models))
    for optimizer in given.optimizers:
        check_outside_tensors(optimizer, planned)
        require_suitable(optimizer, trained, plan)
        check_optimizer(optimizer)


def _prepare_loaders(given: Arguments, plan: Plan, mesh: Mesh) -> None:
    """A prepared loader is a copy of the user's, so it can be made, and refused, before the commit."""
    prepared: list[Any] = []
    for loader in given.loaders:
        trains = bool(given.optimizers) and loader is given.loaders[0]
        prepared.append(prepare_loader(loader, mesh, plan.options.shard_data, trains, earlier=prepared))
        given.results[id(loader)] = prepared[-1]


def _transform(plan: Plan, staged: list[Staged], given: Arguments) -> None:
    apply_plan(plan, staged, given.optimizers)
    for model in plan.models:
        if model.frozen:
            thaw.note_frozen(model)
            guard_other_optimizers()


def _wrap(plan: Plan, staged: list[Staged]) -> None:
    for model, shards in zip(plan.models, staged, strict=True):
        device = device_of(model.survey.root) if model.keeps_device_map else plan.mesh.device
        has_params = any(info.kind == "parameter" for info in model.tensors)
        engine = start_engine(engine_class(plan.capabilities) if has_params else Engine, model, plan, shards)
        install(engine, model.compute, device, moves_inputs=not model.keeps_device_map)
        guard_saving(engine)
        guard_adapter_edits(engine)
        guard_other_wrappers()
        guard_other_optimizers()


def _rebind(given: Arguments, plan: Plan, named: Collection[str]) -> None:
    loaders = [given.results[id(loader)] for loader in given.loaders]
    for optimizer in given.optimizers:
        thaw.thaw(optimizer)
        rebind(optimizer, plan.options, set(named), plan.mesh, loaders)
    for scheduler in given.schedulers:
        prepare_scheduler(scheduler)
    tie_loaders(given.results.values())


def _announce(plan: Plan, changes: str, mesh: Mesh) -> None:
    if not plan.models:
        return
    streams = rng.capture(mesh.device)
    low, high = mesh.control.barrier("prepare()", digest(streams.get(mesh.device.type, streams["torch"]).tolist()))
    if not mesh.is_main:
        return
    if low == high and mesh.data.size > 1:
        changes += "\n  note        all ranks would draw the same dropout and noise; sw.seed(n) gives each its own"
    logger.info("shardwright: %s", changes)
    for model in plan.models:
        for warning in model.warnings:
            warn(warning)
