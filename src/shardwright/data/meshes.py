"""Chooses the mesh that the data follows after a call of `prepare`."""

from collections.abc import Iterable

from torch.optim import Optimizer

from shardwright.distributed.batch_groups import data_mesh, job_mesh, layout_of
from shardwright.distributed.layout import Layout
from shardwright.distributed.mesh import Mesh
from shardwright.planning.plan import Plan
from shardwright.step.rebind import models_of


def mesh_for_data(plan: Plan, objects: Iterable[object]) -> Mesh:
    """Returns the mesh of the options if they share batches, or else of the models that the call's optimizers step.

    A call with neither, as for a loader alone or a frozen teacher, follows the job's layout.
    """
    world = plan.mesh.world
    asked = Layout(context=plan.options.context_parallel, tensor=plan.options.tensor_parallel)
    optimizers = [thing for thing in objects if isinstance(thing, Optimizer)]
    if not optimizers and asked.group_size == 1:
        return job_mesh(world)
    layouts = [layout_of(engine.mesh) for optimizer in optimizers for engine in models_of(optimizer)]
    if plan.models or not layouts:
        layouts.append(asked)
    return data_mesh(world, max(layouts, key=lambda layout: layout.group_size))
