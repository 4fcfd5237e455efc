"""Changes to a model after `prepare`. Each is adopted, or refused by name, so that nothing trains unsynchronized.

New parameters get a small engine of their own, which keeps them whole on every rank. Removed ones stay in the
model's engine, and get no more gradients.
"""

import weakref

import torch
from torch import nn

from shardwright.engines import ENGINES, engine_class, replicating
from shardwright.engines.base import Engine, live
from shardwright.engines.contents import survey_prepared
from shardwright.engines.recurrent import hold_recurrent_weights
from shardwright.engines.weights import Weight, weight_of
from shardwright.errors import ShardwrightError, listing
from shardwright.log import dtype_text
from shardwright.nested import is_distributed
from shardwright.normalization.place import Staged, place, stage
from shardwright.options import Options
from shardwright.paths import shown
from shardwright.planning.agree import agree
from shardwright.planning.plan import ModelPlan, Plan
from shardwright.planning.planner import make_plan
from shardwright.planning.survey import MARK, Found, survey
from shardwright.runtime.world import World
from shardwright.step.gradients import GradientState, state_of

_BEFORE = "Make that change before prepare()."


def start_engine(kind: type[Engine], model: ModelPlan, plan: Plan, staged: Staged, here: World) -> Engine:
    with torch.inference_mode(False), torch.enable_grad():
        engine = kind(model, plan, here)
        engine.gradient_state = GradientState(engine)
        if engine.holds_storage:
            hold_recurrent_weights(engine.module)
        engine.wrap(model, staged)
    engine.follow_changes = Changes(engine, model)
    return engine


def replicate(tensors: dict[str, torch.Tensor], options: Options, here: World) -> Engine:
    """An engine that keeps these tensors whole, starting from rank 0's values. All ranks call it."""
    if any(map(is_distributed, tensors.values())):
        raise ShardwrightError(
            "a parameter was made from a sharded weight after prepare(), as weight_norm and other parametrizations do.",
            _BEFORE,
        )
    holder = nn.Module()
    holder._parameters.update({path.replace(".", "/"): tensor for path, tensor in tensors.items()})  # type: ignore[misc]
    traits = ENGINES[0] if here.size == 1 else replicating()
    settings = Options(engine=traits.engine, find_unused=options.find_unused, audit=options.audit, dtypes={"*": "keep"})
    plan = make_plan([survey(holder, {})], [], settings, here, ENGINES, must_fit=False)
    agree(plan, [], [], here.peers)
    staged = stage(plan.models[0], plan, here)
    place(plan.models[0], staged)
    return start_engine(engine_class(traits), plan.models[0], plan, staged, here)


def refresh_records(engine: Engine) -> None:
    """Brings the records of a model's weights up to date, without any exchange."""
    if isinstance(engine.follow_changes, Changes):
        engine.follow_changes.refresh()


def adopt_new_parameters(engine: Engine) -> None:
    """Before a model is stored, which is never refused for a change. All ranks call it."""
    changes = engine.follow_changes
    if isinstance(changes, Changes):
        new = changes.refresh()
        if engine.traits.weights != "flat" and all(each.tensor.grad is None for each in new):
            changes.adopt(new)


def require_state_to_fit(engine: Engine) -> None:
    """Before optimizer state is stored. State that is split among ranks has no meaning for a resized weight."""
    changes = engine.follow_changes
    if isinstance(changes, Changes) and engine.traits.operands != "all":
        resized = [weight for weight, layout in changes.whole.items() if weight.param.shape != layout[0]]
        if resized:
            changes.refuse_reshaped(resized)


def claim_outside_tensors() -> None:
    """Lets each model take on those of its new parameters that an optimizer has brought to `prepare`."""
    for engine in list(live):
        if MARK in vars(engine.module) and engine.contents.have_changed():
            refresh_records(engine)


class Changes:
    def __init__(self, engine: Engine, model: ModelPlan) -> None:
        self.engine = engine
        self.homes = {w: found.homes for found in model.survey.tensors if (w := weight_of(found.tensor)) is not None}
        self.whole = {weight: _layout(weight.param) for weight in engine.weights if not weight.split}
        self.present = set(self.homes)  # the weights that the model held at the last look
        engine.contents.refresh()

    def __call__(self) -> None:
        """Before a forward pass that may train, and before a step. All ranks call it."""
        engine = self.engine
        reshaped = [weight for weight, layout in self.whole.items() if _layout(weight.param) != layout]
        if reshaped and not engine.traits.one_process:
            self.refuse_reshaped(reshaped)
        if reshaped or engine.contents.have_changed():
            new = self.refresh()
            if engine.traits.weights:
                self.refuse_under_sharding(new)
            self.adopt(new)
            self.place_new_buffers()
            engine.contents.refresh()

    def is_on_own_device(self) -> bool:
        """In one process the script may have moved the model, or spread it by a device map. It then places the rest."""
        engine = self.engine
        return not engine.traits.one_process or all(w.param.device == engine.here.device for w in engine.weights)

    def place_new_buffers(self) -> None:
        if self.is_on_own_device():
            for module in set(self.engine.module.modules()) - set(self.engine.contents.modules.values()):
                for name, buffer in module.named_buffers(recurse=False):
                    setattr(module, name, buffer.to(self.engine.here.device))

    def refresh(self) -> list[Found]:
        """Returns the parameters that no engine runs yet."""
        engine, found = self.engine, survey_prepared(self.engine.module)
        for weight, layout in self.whole.items():
            if _layout(weight.param) != layout:
                weight.shape, weight.span = weight.param.shape, (0, weight.param.numel())
                if weight.operand is weight.param:
                    weight.operand_span = weight.span
                if engine.traits.one_process:
                    weight.dtype, self.whole[weight] = weight.param.dtype, _layout(weight.param)
                    state_of(engine).reattach(weight)
        known = {record: each for each in found if (record := weight_of(each.tensor)) is not None}
        for weight, each in known.items():
            if weight.engine is engine:
                continue
            if weight not in engine.borrowed:
                engine.borrowed.append(weight)
            if MARK not in vars(weight.engine.module):
                weight.path, weight.keys, weight.engine.adopter = each.path, each.saved, weakref.ref(engine)
        if known.keys() != self.present:
            self.present = set(known)
            engine.revision += 1
            engine.removed = {*engine.weights, *engine.borrowed} - self.present
        return [each for each in found if each.kind == "parameter" and weight_of(each.tensor) is None]

    def adopt(self, new: list[Found]) -> None:
        engine, here = self.engine, self.engine.here
        if not self.is_on_own_device():
            return
        if here.size > 1 and (late := [shown(each.path) for each in new if each.tensor.grad is not None]):
            raise ShardwrightError(
                f"{listing(late)}: added after prepare(), and given gradients before the ranks had agreed on values.",
                f"{_BEFORE} Or pass an optimizer that holds them to prepare() before they are used.",
            )
        if not new:
            return
        here.peers.meet(
            f"the first use of {listing((shown(each.path) for each in new), 3)}, added after prepare()",
            hint="Change the model on every rank. To evaluate a changed model on one rank, use torch.no_grad().",
        )
        added = replicate({each.path: each.tensor for each in new}, engine.options, here)
        engine.borrowed += added.weights
        self.refresh()

    def refuse_reshaped(self, reshaped: list[Weight]) -> None:
        weight = reshaped[0]
        raise ShardwrightError(
            f"{shown(weight.path)} was resized, moved or cast after prepare(), from {_text(self.whole[weight])} to "
            f"{_text(_layout(weight.param))}, so its gradients are no longer synchronized.",
            "Resize it before prepare(). In place of .to() or .half(), pass device= or precision= to prepare().",
        )

    def refuse_under_sharding(self, new: list[Found]) -> None:
        engine, modules = self.engine, set(self.engine.module.modules())
        if engine.traits.weights == "flat" and (new or self.present != set(self.homes)):
            paths = [each.path for each in new] or [weight.path for weight in self.present ^ set(self.homes)]
            raise ShardwrightError(
                f"{listing(map(shown, paths))}: added or removed after prepare(), which {engine.traits.spelled} "
                "cannot follow.",
                f"{_BEFORE} Or use engine='fsdp'.",
            )
        for weight, homes in self.homes.items():
            for home, name in homes:
                held = home._parameters.get(name)
                if home in modules and weight.engine is engine and (held is None or weight_of(held) is not weight):
                    raise ShardwrightError(
                        f"{shown(weight.path)} was replaced or removed after prepare(), inside a module whose weights "
                        "are sharded.",
                        f"{_BEFORE} Or replace the whole module.",
                    )


def _layout(param: torch.Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return param.shape, param.dtype, param.device


def _text(layout: tuple[torch.Size, torch.dtype, torch.device]) -> str:
    return f"{tuple(layout[0])} {dtype_text(layout[1])} on {layout[2]}"
