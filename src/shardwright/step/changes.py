"""Starts a model's engine, and follows later changes to the model, so that nothing trains unsynchronized.

Each change is adopted, or refused by name. New parameters get a small engine of their own, which keeps them unsharded.
Removed ones stay in the model's engine, and get no more gradients.
"""

import weakref
from collections.abc import Iterable

import torch
from torch import nn

from shardwright._compat.modules import (
    parameter_table,
)
from shardwright.distributed.mesh import Mesh
from shardwright.distributed.sharding import Replicated
from shardwright.engines import DDP, ENGINES, SINGLE, engine_class
from shardwright.engines.additions import Additions
from shardwright.engines.base import Engine, ParamInfo, all_engines, forget_alias, param_info_of
from shardwright.engines.contents import survey_prepared
from shardwright.engines.recurrent import hold_recurrent_weights
from shardwright.engines.whole.generate import gather_once_in_generate
from shardwright.errors import ShardwrightError, listing
from shardwright.loading.place import Staged, place, stage
from shardwright.log import dtype_text
from shardwright.nested import is_dtensor
from shardwright.options import Options
from shardwright.paths import display_path
from shardwright.planning.agree import agree
from shardwright.planning.plan import ModelPlan, Plan
from shardwright.planning.planner import make_plan
from shardwright.planning.survey import PREPARED, survey
from shardwright.planning.tensor_info import TensorInfo
from shardwright.step.gradients import GradientState, state_of

_BEFORE = "Make that change before prepare()."


def start_engine(kind: type[Engine], model: ModelPlan, plan: Plan, staged: Staged) -> Engine:
    """Builds an engine with its gradient state, and has it wrap the model."""
    with torch.inference_mode(False), torch.enable_grad():
        engine = kind(model, plan)
        state = engine.gradient_state = GradientState(engine)
        if engine.holds_storage:
            hold_recurrent_weights(engine.module)
        engine.additions = Additions(model)
        with state.hooks.taking_over(model.tensors), engine.additions.recording():
            engine.wrap(model, staged)
            if engine.capabilities.shards_params:
                gather_once_in_generate(engine)
    engine.changes = Changes(engine, model)
    return engine


def require_replicable(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        if is_dtensor(tensor):
            raise ShardwrightError(
                "a parameter was made from a sharded weight after prepare(), as weight_norm and other "
                "parametrizations do.",
                _BEFORE,
            )
        if tensor.is_meta:
            raise ShardwrightError(
                f"a parameter of shape {tuple(tensor.shape)} that no model was prepared with is on the meta device.",
                "Give it a value, or make it a parameter of the model before prepare().",
            )


def replicate(tensors: dict[str, torch.Tensor], options: Options, mesh: Mesh) -> Engine:
    """Returns an engine that keeps these tensors unsharded, starting from rank 0's values. All ranks call it."""
    require_replicable(tensors.values())
    holder = nn.Module()
    parameter_table(holder).update({path.replace(".", "/"): tensor for path, tensor in tensors.items()})
    capabilities = SINGLE if mesh.job.size == 1 else DDP
    settings = Options(
        engine=capabilities.engine, find_unused=options.find_unused, audit=options.audit, dtypes={"*": "keep"}
    )
    plan = make_plan([survey(holder, {})], [], settings, mesh.world, ENGINES, must_fit=False)
    agree(plan, [], [], mesh.control)
    staged = stage(plan.models[0], plan)
    place(plan.models[0], staged)
    return start_engine(engine_class(capabilities), plan.models[0], plan, staged)


def refresh_records(engine: Engine) -> None:
    """Brings the records of a model's weights up to date, without any exchange."""
    changes_of(engine).refresh()


def adopt_new_parameters(engine: Engine) -> None:
    """Takes up added parameters where it can, and refuses nothing, since a save must not fail. All ranks call it."""
    changes = changes_of(engine)
    new = changes.refresh()
    if engine.capabilities.follows_changes and all(each.tensor.grad is None for each in new):
        changes.adopt(new)


def require_state_to_fit(engine: Engine) -> None:
    """Raises if a parameter was resized whose optimizer state is sharded, which can then not be stored."""
    changes = changes_of(engine)
    if engine.capabilities.shards_optimizer:
        resized = [info for info, layout in changes.unsharded.items() if info.tensor.shape != layout[0]]
        if resized:
            changes.refuse_reshaped(resized)


def claim_outside_tensors() -> None:
    """Lets each model take on those of its new parameters that an optimizer has brought to `prepare`."""
    for engine in list(all_engines):
        if PREPARED in vars(engine.module) and engine.contents.have_changed():
            refresh_records(engine)


def changes_of(engine: Engine) -> "Changes":
    assert isinstance(engine.changes, Changes)
    return engine.changes


class Changes:
    """Compares one model with its engine's records."""

    def __init__(self, engine: Engine, model: ModelPlan) -> None:
        self.engine = engine
        self.owners = {
            w: found.owners for found in model.survey.tensors if (w := param_info_of(found.tensor)) is not None
        }
        self.unsharded = {info: _layout(info.tensor) for info in engine.params if not info.spec.is_sharded}
        self.present = set(self.owners)  # the weights that the model held at the last look
        # The modules inside which tensor-parallel ranks have different activations.
        self.split_regions = [model.survey.by_fqn[region.owner] for region in model.regions]
        self.proved = {module for region in self.split_regions for module in region.modules()}
        engine.contents.refresh()

    def follow(self) -> None:
        """Adopts or refuses each change. All ranks call it, before a forward pass that may train and before a step."""
        engine = self.engine
        reshaped = [info for info, layout in self.unsharded.items() if _layout(info.tensor) != layout]
        if reshaped and not engine.capabilities.one_process:
            self.refuse_reshaped(reshaped)
        if reshaped or engine.contents.have_changed():
            new = self.refresh()
            if engine.capabilities.shards_params:
                self.refuse_under_sharding(new)
            self.adopt(new)
            self.place_new_buffers()
            engine.contents.refresh()

    def is_on_own_device(self) -> bool:
        """Whether the model is on the rank's device. In one process the script may have moved or spread it."""
        engine = self.engine
        return not engine.capabilities.one_process or all(w.tensor.device == engine.mesh.device for w in engine.params)

    def place_new_buffers(self) -> None:
        if self.is_on_own_device():
            for module in set(self.engine.module.modules()) - set(self.engine.contents.modules.values()):
                for name, buffer in module.named_buffers(recurse=False):
                    setattr(module, name, buffer.to(self.engine.mesh.device))

    def refresh(self) -> list[TensorInfo]:
        """Updates the records from the model, and returns the parameters that no engine runs yet."""
        engine, found = self.engine, survey_prepared(self.engine.module)
        for info, layout in self.unsharded.items():
            if _layout(info.tensor) != layout:
                info.shape = info.tensor.shape
                info.spec = Replicated.even(info.shape, engine.mesh)
                if info.optim_shard is info.tensor:
                    info.grad_spec = info.optim_spec = info.spec
                if engine.capabilities.one_process:
                    info.dtype, self.unsharded[info] = info.tensor.dtype, _layout(info.tensor)
                    state_of(engine).reattach(info)
        known = {record: each for each in found if (record := param_info_of(each.tensor)) is not None}
        for info, each in known.items():
            if info.engine is engine:
                continue
            if info not in engine.borrowed:
                engine.borrowed.append(info)
            if PREPARED not in vars(info.engine.module):
                info.paths, info.fqn, info.fqns = each.paths, each.fqn, each.fqns
                info.engine.adopter = weakref.ref(engine)
        if known.keys() != self.present:
            self.present = set(known)
            engine.revision += 1
            engine.removed = {*engine.params, *engine.borrowed} - self.present
        return [each for each in found if each.kind == "parameter" and param_info_of(each.tensor) is None]

    def adopt(self, new: list[TensorInfo]) -> None:
        """Gives new parameters an engine of their own."""
        engine, mesh = self.engine, self.engine.mesh
        if not self.is_on_own_device():
            return
        if mesh.job.size > 1 and (late := [display_path(each.path) for each in new if each.tensor.grad is not None]):
            raise ShardwrightError(
                f"{listing(late)}: added after prepare(), and given gradients before the ranks had agreed on values.",
                f"{_BEFORE} Or pass an optimizer that holds them to prepare() before they are used.",
            )
        if not new:
            return
        mesh.control.barrier(
            f"the first use of {listing((display_path(each.path) for each in new), 3)}, added after prepare()",
            hint="Change the model on every rank. To evaluate a changed model on one rank, use torch.no_grad().",
        )
        added = replicate({each.path: each.tensor for each in new}, engine.options, mesh)
        engine.borrowed += added.params
        self.refresh()

    def readopt(self, infos: list[ParamInfo]) -> None:
        """Treats parameters that the engine took for frozen as new ones, which now train. All ranks call it."""
        for info in infos:
            forget_alias(info.tensor)
            del self.owners[info], self.unsharded[info]
            self.engine.handed_over.add(info)
        self.adopt(self.refresh())

    def refuse_reshaped(self, reshaped: list[ParamInfo]) -> None:
        info = reshaped[0]
        raise ShardwrightError(
            f"{display_path(info.path)} was resized, moved or cast after prepare(), "
            f"from {_text(self.unsharded[info])} to {_text(_layout(info.tensor))}, "
            "so its gradients are no longer synchronized.",
            "Resize it before prepare(). In place of .to() or .half(), pass device= or precision= to prepare().",
        )

    def refuse_under_sharding(self, new: list[TensorInfo]) -> None:
        engine = self.engine
        if not engine.capabilities.follows_changes and (new or self.present != set(self.owners)):
            paths = [each.path for each in new] or [info.path for info in self.present ^ set(self.owners)]
            raise ShardwrightError(
                f"{listing(dict.fromkeys(map(display_path, paths)))}: added or removed after prepare(), which "
                f"{engine.capabilities.spelled} cannot follow.",
                f"{_BEFORE} Or use engine='fsdp'.",
            )
        for each in new:
            for owner, _ in each.owners:
                self.refuse_in_split_region(owner, display_path(each.path))
        self.refuse_unproved()
        self.refuse_replaced()

    def refuse_unproved(self) -> None:
        """A module without parameters may still mix the features of which a rank has only some."""
        added = {module for region in self.split_regions for module in region.modules()} - self.proved
        for fqn, module in self.engine.module.named_modules():
            if module in added:
                self.refuse_in_split_region(module, display_path(fqn))

    def refuse_in_split_region(self, module: nn.Module, added: str) -> None:
        """Raises if what is added to this module, or the module itself, would meet activations that are split."""
        if any(module in region.modules() for region in self.split_regions):
            raise ShardwrightError(
                f"{added} cannot be added after prepare(), among layers that tensor_parallel has split.",
                "Add it before prepare(), and freeze it or switch it off until it is needed.",
            )

    def require_in_place(self) -> None:
        """FSDP puts each weight back under its old name as it gathers it, also in a forward pass without gradients."""
        if self.engine.capabilities.uses_dtensors and self.engine.contents.have_changed():
            self.refuse_unproved()
            self.refuse_replaced()

    def refuse_replaced(self) -> None:
        engine, modules = self.engine, set(self.engine.module.modules())
        for info, owners in self.owners.items():
            for owner, name in owners:
                held = parameter_table(owner).get(name)
                if owner in modules and info.engine is engine and (held is None or param_info_of(held) is not info):
                    raise ShardwrightError(
                        f"{display_path(info.path)} was replaced or removed after prepare(), inside a module "
                        "whose weights are sharded.",
                        f"{_BEFORE} Or replace the whole module.",
                    )


def _layout(param: torch.Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return param.shape, param.dtype, param.device


def _text(layout: tuple[torch.Size, torch.dtype, torch.device]) -> str:
    return f"{tuple(layout[0])} {dtype_text(layout[1])} on {layout[2]}"
