"""From surveys, optimizers, options and the world to a plan."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.optim import Optimizer

from shardwright._compat.layers import is_flat_shard
from shardwright.distributed.world import World
from shardwright.errors import ShardwrightError, listing
from shardwright.garbage import without_collections
from shardwright.log import dtype_text
from shardwright.nested import is_dtensor
from shardwright.options import Options
from shardwright.paths import ancestors, display_path, no_match, select
from shardwright.planning.blocks import find_blocks
from shardwright.planning.capabilities import Capabilities
from shardwright.planning.choice import Chooser
from shardwright.planning.dtypes import HALVES, plan_dtypes
from shardwright.planning.optimizers import OptimizerRequirements, requirements_of
from shardwright.planning.placement import plan_placement
from shardwright.planning.plan import ModelPlan, Plan
from shardwright.planning.shards import choose_specs
from shardwright.planning.shared_memory import find_overlaps
from shardwright.planning.survey import Survey
from shardwright.planning.tensor_info import TensorInfo


@without_collections()
def make_plan(
    surveys: list[Survey],
    optimizers: list[Optimizer],
    options: Options,
    world: World,
    engines: Sequence[Capabilities],
    must_fit: bool = True,
) -> Plan:
    """Decides dtypes, blocks, the engine and every tensor's shard spec. It fills in the surveys' records."""
    stays_whole = options.engine in ("single", "ddp") or (options.engine == "auto" and world.size == 1)
    requirements = _requirements_by_tensor(optimizers, world.device, long=not stays_whole)
    models = [_plan_model(survey, requirements, _options_for(options, survey, surveys), world) for survey in surveys]
    chooser = Chooser(models, options, world, engines)
    plan = chooser.plan()
    if options.tensor_parallel > 1 and models and plan.capabilities.shards_params:
        from shardwright.planning.splits import require_splits

        require_splits(models, options.tensor_parallel)
    if must_fit and optimizers:
        chooser.require_fit(plan)
    elif must_fit:  # it may never be trained, so only its weights are sure to be needed
        chooser.require_fit(replace(plan, memory=replace(plan.memory, gradients=0, optimizer=0)))
    return placed(chooser, plan)


def placed(chooser: Chooser, plan: Plan) -> Plan:
    """Gives every tensor its shard spec under the plan's engine."""
    specs = choose_specs(chooser.classes, plan.capabilities, plan.mesh)
    for model in plan.models:
        plan_placement(model, plan, specs)
    return plan


def _options_for(options: Options, survey: Survey, surveys: list[Survey]) -> Options:
    """The options without the paths that belong to other models of the call."""
    if len(surveys) == 1:
        return options

    def applies(wanted: str | type) -> bool:
        return _mentions(survey, wanted) or not any(_mentions(other, wanted) for other in surveys)

    return replace(
        options,
        dtypes={pattern: value for pattern, value in options.dtypes.items() if applies(pattern)},
        hidden={pattern: value for pattern, value in options.hidden.items() if applies(pattern)},
        blocks=None if options.blocks is None else tuple(filter(applies, options.blocks)) or None,
    )


def _mentions(survey: Survey, wanted: str | type) -> bool:
    if isinstance(wanted, type):
        return any(isinstance(module, wanted) for module in survey.modules.values())
    return bool(select(wanted, survey.fqns | {type(module).__name__ for module in survey.modules.values()}))


def _requirements_by_tensor(
    optimizers: list[Optimizer], device: torch.device, long: bool
) -> dict[int, OptimizerRequirements] | None:
    if not optimizers:
        return None
    by_tensor = {}
    for optimizer in optimizers:
        tried: dict[str, OptimizerRequirements] = {}
        for group in optimizer.param_groups:
            settings = repr([item for item in group.items() if item[0] not in ("params", "param_names", "lr")])
            if group["params"] and settings not in tried:
                tried[settings] = requirements_of(optimizer, group, device, long=long)
            by_tensor.update({id(param): tried[settings] for param in group["params"]})
    return by_tensor


def _plan_model(
    survey: Survey, requirements: dict[int, OptimizerRequirements] | None, options: Options, world: World
) -> ModelPlan:
    _refuse_unusable(survey)
    params = [info for info in survey.tensors if info.kind == "parameter" and info.tensor.requires_grad]
    hidden = [info for info in params if info.hidden and id(info.tensor) not in (requirements or ())]
    wanted = _asked_to_train(survey, options)
    adopted = [info for info in hidden if not wanted.isdisjoint(ancestors(info.fqn))]
    frozen = [info for info in hidden if wanted.isdisjoint(ancestors(info.fqn))]
    trains = set(params) - set(frozen)
    dtypes, compute = plan_dtypes(survey, trains, options)

    tensors = survey.tensors
    for info in tensors:
        info.shape, info.dtype, info.device = info.tensor.shape, dtypes[info], world.device
        info.trains = info in trains
        if info.trains:
            info.requirements = OptimizerRequirements() if requirements is None else requirements.get(id(info.tensor))
    if requirements and adopted:
        first = next((info.requirements for info in tensors if info.requirements), next(iter(requirements.values())))
        for info in tensors:
            if info.trains and info.hidden:
                info.requirements = info.requirements or first
    blocks = find_blocks(survey, options)
    plan = ModelPlan(survey=survey, compute=compute, blocks=blocks, adopted=adopted, frozen=frozen)
    plan.recomputed = blocks if options.activation_checkpointing is True else ()
    plan.reshard = dict.fromkeys(("", *blocks), "forward" if options.reshard == "auto" else options.reshard)
    if options.tensor_parallel > 1:
        from shardwright.planning.splits import plan_splits

        plan_splits(plan, options)
    overlaps = find_overlaps(tensors)
    plan.overlaps = [each for each in overlaps if each.stays_in_place]
    if parted := [each for each in overlaps if not each.stays_in_place]:
        plan.warnings.append(
            f"{parted[0]}, and moving or casting them parts the two, as `.to()` does. To keep them tied, register one "
            "Parameter in both places, or make the tie on the model's device and in its final dtype."
        )
    if options.activation_checkpointing and not plan.blocks and any(info.trains for info in tensors):
        raise ShardwrightError(
            "activation_checkpointing needs blocks, and the model has no repeated modules.", "Name them with blocks=."
        )
    if frozen:
        owners = list(dict.fromkeys(_attribute(info, survey) for info in frozen))
        plan.warnings.append(
            f"{listing(map(display_path, owners))}: these weights require gradients but are not registered, and no "
            "optimizer of this call holds them, so they are frozen. To train them, give this call that optimizer, or "
            f"hidden={dict.fromkeys(owners, 'train')}. If they are meant to be frozen, call requires_grad_(False) "
            "on them."
        )
    narrow = [info for info in tensors if info.requirements and info.dtype in HALVES]
    if narrow and options.precision == "auto" and requirements is not None:
        plan.warnings.append(
            f"{len(narrow)} weights, such as {display_path(narrow[0].path)}, train in "
            f"{dtype_text(narrow[0].dtype)} with no fp32 masters, so small updates are lost. "
            "Pass precision='bf16' for masters, or 'bf16-true' to accept it."
        )
    if options.precision == "fp16" and (bad := [t for t in narrow if t.dtype == torch.float16]):
        raise ShardwrightError(
            f"dtypes= keeps {display_path(bad[0].path)} in float16, where its scaled gradient cannot be unscaled.",
            "Freeze it, or remove it from dtypes= so that it gets an fp32 master.",
        )
    return plan


def _attribute(info: TensorInfo, survey: Survey) -> str:
    """The FQN of the attribute through which a hidden weight is reached."""
    fqns = ancestors(info.fqn)[::-1]
    hidden = set(map(id, survey.hidden.values()))
    return next(fqn for fqn in fqns if fqn not in survey.by_fqn or id(survey.by_fqn[fqn]) in hidden)


def _asked_to_train(survey: Survey, options: Options) -> set[str]:
    patterns = [pattern for pattern, what in options.hidden.items() if what == "train"]
    hidden = {k for f in survey.tensors if f.hidden and f.kind == "parameter" for k in ancestors(f.fqn)[:-1]}
    for pattern in patterns:
        if not select(pattern, hidden):
            raise no_match("hidden", pattern, hidden, "no hidden weight")
    return {fqn for pattern in patterns for fqn in select(pattern, hidden)}


def _refuse_unusable(survey: Survey) -> None:
    for info in survey.tensors:
        tensor, where = info.tensor, display_path(info.path)
        if is_dtensor(tensor) or is_flat_shard(tensor):
            raise ShardwrightError(
                f"{where} is already sharded.", "Pass the model before any fully_shard, FSDP or zero.Init call."
            )
        if torch.nn.parameter.is_lazy(tensor):
            raise ShardwrightError(
                f"{where} is lazy and has no shape yet.", "Run one forward pass before you build the optimizer."
            )
