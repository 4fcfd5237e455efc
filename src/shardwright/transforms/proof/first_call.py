"""Proves a model for which no input could be made up at its first call, before that call computes anything."""

from typing import Any

import torch

from shardwright._compat.module_calls import CALL
from shardwright.planning.doubles import Double
from shardwright.planning.plan import ModelPlan, Plan
from shardwright.planning.survey import PREPARED
from shardwright.transforms.context_parallel import Ranks, split_sequence
from shardwright.transforms.override import Override
from shardwright.transforms.proof.prover import Prover, require_something_split, unprovable
from shardwright.transforms.proof.subjects import Finder


class Postponed:
    """Keeps a double from before the model was sharded."""

    def __init__(self, model: ModelPlan, plan: Plan) -> None:
        self.model, self.plan = model, plan
        self.double = Double(model, torch.device("meta")).plan

    def install(self) -> None:
        _FirstCall(self)

    def finish(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The sequence is split only now, since only now is it known how the blocks are called."""
        model, mesh = self.model, self.plan.mesh
        finder = Finder(self.double, mesh.device, mesh.context.size)
        subject = finder.on_shared_batch("a part of the first batch", args, kwargs, mesh.control)
        if subject is None:
            raise unprovable(model, finder.failure)
        model.layouts = Prover(self.double, mesh, self.plan.options.chunked_loss).prove([subject])
        if len(self.plan.models) == 1:
            require_something_split(self.plan)
        if model.layouts:
            split_sequence(model, Ranks(mesh.context))


class _FirstCall(Override):
    def __init__(self, proof: Postponed) -> None:
        super().__init__(proof.model.survey.root, CALL)
        self.proof: Postponed | None = proof

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "proof": None}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_unsharded = getattr(vars(self.module).get(PREPARED), "engine", None) is None  # a rank may then be alone
        if self.proof is not None and not is_unsharded:
            torch.compiler.disable(self.proof.finish)(args, kwargs)
            self.proof = None
        return self.__wrapped__(*args, **kwargs)
