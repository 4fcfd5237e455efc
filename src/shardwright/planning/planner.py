"""From surveys, optimizers, options and the world to a plan."""

import gc
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.optim import Optimizer

from shardwright.errors import ShardwrightError, listing
from shardwright.log import dtype_text
from shardwright.nested import is_distributed
from shardwright.options import Options
from shardwright.paths import lineage, no_match, select, shown
from shardwright.planning.blocks import find_blocks
from shardwright.planning.choice import Chooser
from shardwright.planning.dtypes import HALVES, plan_dtypes
from shardwright.planning.memory import can_split
from shardwright.planning.optimizers import Needs, needs_of
from shardwright.planning.plan import ModelPlan, Plan, TensorPlan
from shardwright.planning.survey import Found, Survey
from shardwright.planning.traits import Traits
from shardwright.planning.walk import without_collections
from shardwright.runtime.device import CPU
from shardwright.runtime.world import World


@without_collections()
def make_plan(
    surveys: list[Survey],
    optimizers: list[Optimizer],
    options: Options,
    here: World,
    engines: Sequence[Traits],
    must_fit: bool = True,
) -> Plan:
    needs = _needs_by_tensor(optimizers, here.device)
    models = [_plan_model(survey, needs, _share(options, survey, surveys), here) for survey in surveys]
    chooser = Chooser(models, options, here, engines)
    plan = chooser.plan()
    if must_fit and optimizers:
        chooser.require_fit(plan)
    elif must_fit:  # it may never be trained, so only its weights are sure to be needed
        chooser.require_fit(replace(plan, memory=replace(plan.memory, gradients=0, optimizer=0)))
    for model in models:
        _place(model, plan)
    return plan


def _share(options: Options, survey: Survey, surveys: list[Survey]) -> Options:
    """The options without the paths that belong to other models of the call."""
    if len(surveys) == 1:
        return options

    def mine(wanted: str | type) -> bool:
        return _mentions(survey, wanted) or not any(_mentions(other, wanted) for other in surveys)

    return replace(
        options,
        dtypes={pattern: value for pattern, value in options.dtypes.items() if mine(pattern)},
        hidden={pattern: value for pattern, value in options.hidden.items() if mine(pattern)},
        blocks=None if options.blocks is None else tuple(filter(mine, options.blocks)) or None,
    )


def _mentions(survey: Survey, wanted: str | type) -> bool:
    if isinstance(wanted, type):
        return any(isinstance(module, wanted) for module in survey.modules.values())
    return bool(select(wanted, survey.keys | {type(module).__name__ for module in survey.modules.values()}))


def _needs_by_tensor(optimizers: list[Optimizer], device: torch.device) -> dict[int, Needs] | None:
    if not optimizers:
        return None
    by_tensor = {}
    for optimizer in optimizers:
        tried: dict[str, Needs] = {}
        for group in optimizer.param_groups:
            settings = repr([item for item in group.items() if item[0] not in ("params", "param_names", "lr")])
            if group["params"] and settings not in tried:
                tried[settings] = needs_of(optimizer, group, device)
            by_tensor.update({id(param): tried[settings] for param in group["params"]})
    return by_tensor


def _plan_model(survey: Survey, needs: dict[int, Needs] | None, options: Options, here: World) -> ModelPlan:
    _refuse_unusable(survey)
    weights = [found for found in survey.tensors if found.kind == "parameter" and found.tensor.requires_grad]
    hidden = [found for found in weights if found.hidden and id(found.tensor) not in (needs or ())]
    if hidden:
        held = _held_by_any_optimizer()
        hidden = [found for found in hidden if id(found.tensor) not in held]
    wanted = _asked_to_train(survey, options)
    adopted = [found for found in hidden if not wanted.isdisjoint(lineage(found.key))]
    frozen = [found for found in hidden if wanted.isdisjoint(lineage(found.key))]
    trains = set(weights) - set(frozen)
    dtypes, compute = plan_dtypes(survey, trains, options)

    tensors = []
    for found in survey.tensors:
        tensor = TensorPlan(found, found.tensor.shape, dtypes[found], here.device, found in trains)
        if tensor.trains:
            tensor.needs = Needs() if needs is None else needs.get(id(found.tensor))
        tensors.append(tensor)
    if needs and adopted:
        first = next((tensor.needs for tensor in tensors if tensor.needs), next(iter(needs.values())))
        for tensor in tensors:
            if tensor.trains and tensor.found.hidden:
                tensor.needs = tensor.needs or first
    plan = ModelPlan(survey, tensors, compute, find_blocks(survey, options), adopted, frozen)
    if options.activation_checkpointing and not plan.blocks and any(tensor.trains for tensor in tensors):
        why = "with find_unused=True none are guessed" if options.find_unused else "the model has no repeated modules"
        raise ShardwrightError(f"activation_checkpointing needs blocks, and {why}.", "Name them with blocks=.")
    if frozen:
        owners = list(dict.fromkeys(_attribute(found, survey) for found in frozen))
        plan.warnings.append(
            f"{listing(map(shown, owners))}: these weights require gradients but are not registered, so no optimizer "
            f"holds them and they stay frozen. To train them, pass hidden={dict.fromkeys(owners, 'train')}. "
            "If they are meant to be frozen, call requires_grad_(False) on them."
        )
    narrow = [tensor for tensor in tensors if tensor.needs and tensor.dtype in HALVES]
    if narrow and options.precision == "auto" and needs is not None:
        plan.warnings.append(
            f"{len(narrow)} weights, such as {shown(narrow[0].found.path)}, train in {dtype_text(narrow[0].dtype)} "
            "with no fp32 masters, so small updates are lost. "
            "Pass precision='bf16' for masters, or 'bf16-true' to accept it."
        )
    if options.precision == "fp16" and (bad := [t for t in narrow if t.dtype == torch.float16]):
        raise ShardwrightError(
            f"dtypes= keeps {shown(bad[0].found.path)} in float16, where its scaled gradient cannot be unscaled.",
            "Freeze it, or remove it from dtypes= so that it gets an fp32 master.",
        )
    return plan


def _attribute(found: Found, survey: Survey) -> str:
    """The key of the attribute through which a hidden weight is reached."""
    keys = lineage(found.key)[::-1]
    hidden = set(map(id, survey.hidden.values()))
    return next(key for key in keys if key not in survey.by_key or id(survey.by_key[key]) in hidden)


def _held_by_any_optimizer() -> set[int]:
    """An optimizer may be prepared after its model, so every one that exists is asked."""
    kinds, found = [Optimizer], []
    while kinds:
        found.append(kinds.pop())
        kinds += found[-1].__subclasses__()
    known = set(found)
    optimizers = [thing for thing in gc.get_objects() if type(thing) in known]
    return {id(p) for opt in optimizers for group in vars(opt).get("param_groups", ()) for p in group["params"]}


def _asked_to_train(survey: Survey, options: Options) -> set[str]:
    patterns = [pattern for pattern, what in options.hidden.items() if what == "train"]
    hidden = {k for f in survey.tensors if f.hidden and f.kind == "parameter" for k in lineage(f.key)[:-1]}
    for pattern in patterns:
        if not select(pattern, hidden):
            raise no_match("hidden", pattern, hidden, "no hidden weight")
    return {key for pattern in patterns for key in select(pattern, hidden)}


def _refuse_unusable(survey: Survey) -> None:
    for found in survey.tensors:
        tensor, where = found.tensor, shown(found.path)
        if is_distributed(tensor) or hasattr(tensor, "ds_id") or hasattr(tensor, "_fsdp_flattened"):
            raise ShardwrightError(
                f"{where} is already sharded.", "Pass the model before any fully_shard, FSDP or zero.Init call."
            )
        if torch.nn.parameter.is_lazy(tensor):
            raise ShardwrightError(
                f"{where} is lazy and has no shape yet.", "Run one forward pass before you build the optimizer."
            )


def _place(model: ModelPlan, plan: Plan) -> None:
    """Gives each tensor its device, its block and the way it is split."""
    device_map = vars(model.survey.root).get("hf_device_map") or any(
        "hf_device_map" in vars(module) for module in model.survey.modules.values()
    )
    hooked = any("_hf_hook" in vars(module) for module in model.survey.modules.values())
    model.keeps_device_map = bool(device_map and hooked and plan.traits.one_process and plan.ranks == 1)
    if plan.traits.weights == "flat":  # a flat weight stays the object it was, so any can be split
        for tensor in model.tensors:
            if tensor.found.kind == "parameter":
                tensor.split, tensor.device = "flat", CPU if plan.options.offload == "all" else tensor.device
    if plan.traits.weights != "rows":
        return
    blocks = set(model.blocks)
    block_of = {
        id(module): next((above for above in lineage(key) if above in blocks), "")
        for key, module in model.survey.by_key.items()
    }
    sizes: dict[str, Counter[torch.dtype]] = {}
    for tensor in filter(can_split, model.tensors):
        owners = {block_of[id(home)] for home, _ in tensor.found.homes}
        if len(tensor.found.paths) > 1:
            owners |= {next((k for k in lineage(key) if k in blocks), "") for key in tensor.found.saved}
        tensor.block, tensor.split = owners.pop() if len(owners) == 1 else "", "rows"
        if tensor.trains:
            sizes.setdefault(tensor.block, Counter())[tensor.dtype] += tensor.shape.numel()
    for tensor in filter(can_split, model.tensors):
        # A block's gradients are reduced in one buffer, of one dtype.
        odd = tensor.trains and tensor.dtype != sizes[tensor.block].most_common(1)[0][0]
        if odd or tensor.dtype.is_complex:
            tensor.split = None
        elif plan.options.offload == "all":
            tensor.device = CPU
