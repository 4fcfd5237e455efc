"""The part of the pipeline that changes the user's model. Whatever can fail has been done before."""

from torch.optim import Optimizer

from shardwright.loading.place import Staged, place
from shardwright.planning.plan import Plan
from shardwright.transforms.dtypes import separate_dtypes
from shardwright.transforms.features import apply_features
from shardwright.transforms.hidden import register
from shardwright.transforms.optimizer_state import adjust_optimizers
from shardwright.transforms.wrappers import remove_device_dispatch


def apply_plan(plan: Plan, staged: list[Staged], optimizers: list[Optimizer]) -> None:
    adjust_optimizers(optimizers, plan.models)
    for model, values in zip(plan.models, staged, strict=True):
        register(model)
        remove_device_dispatch(model)
        place(model, values)
        separate_dtypes(model, plan.mesh.device)
        apply_features(model, plan.options, plan.mesh)
