"""`tensor_parallel=N`: runs the plan's layers on each rank's part of their weights."""

from shardwright.distributed.mesh import Mesh
from shardwright.planning.plan import ModelPlan


def split_layers(model: ModelPlan, mesh: Mesh) -> None:
    """Gives the layers their styles. Their parameters, which are on the meta device, become DTensors."""
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    for fqn, name in model.styles.items():
        style = ColwiseParallel() if name == "column" else RowwiseParallel()
        parallelize_module(model.survey.by_fqn[fqn], mesh.tensor_mesh, style, src_data_rank=None)
