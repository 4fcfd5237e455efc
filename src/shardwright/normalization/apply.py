"""The part of the pipeline that changes the user's model. Whatever can fail has been done before."""

from torch.optim import Optimizer

from shardwright.normalization.features import apply_features
from shardwright.normalization.islands import separate_dtypes
from shardwright.normalization.place import Staged, place
from shardwright.normalization.register import register
from shardwright.normalization.state import adjust_optimizers
from shardwright.normalization.wrappers import settle_devices
from shardwright.planning.plan import Plan
from shardwright.runtime.world import World


def apply_plan(plan: Plan, staged: list[Staged], optimizers: list[Optimizer], here: World) -> None:
    adjust_optimizers(optimizers, plan.models)
    for model, values in zip(plan.models, staged, strict=True):
        register(model)
        settle_devices(model)
        place(model, values)
        separate_dtypes(model, here.device)
        apply_features(model, plan.options, here)
