"""Keeps the parameters that tensor parallelism does not split equal on its ranks, bit for bit.

Each rank computes their gradients by itself. Deterministic kernels give all the same bits, and nothing need be sent.
Others differ by rounding, which an optimizer such as Adam magnifies. So audited steps, from the first on, compare the
gradients. Once they have differed, the model is *unsteady*: each step averages them, in one all-reduce.
"""

import weakref

import torch
import torch.distributed as dist

from shardwright.distributed.control import digest
from shardwright.distributed.fingerprint import fingerprint
from shardwright.distributed.same_batch import is_due
from shardwright.engines.base import Engine, ParamInfo
from shardwright.engines.full_tensors import average
from shardwright.nested import raw_bytes
from shardwright.step.norms import local_norm
from shardwright.step.window import Window

_ROUNDING = 2.0**-5  # of the gradients' norm, which allows for 16-bit kernels. More than that is for the audit to name.
_PLACE = "the comparison of tensor-parallel ranks' gradients"

_unsteady: "weakref.WeakSet[Engine]" = weakref.WeakSet()


def agree_on_gradients(window: Window) -> None:
    """All ranks call it, once the gradients are ready for a real step."""
    for engine, usage in window.members.items():
        if engine.mesh.tensor.size == 1:
            continue
        compares = engine not in _unsteady and engine.options.audit and is_due(window.steps + 1)
        if compares and _differ_by_rounding(engine, engine.gradients(_replicated(usage.params))):
            _unsteady.add(engine)
        if engine in _unsteady:
            average(engine.gradients(_replicated(usage.params)), engine.mesh, engine.mesh.tensor)


def agree_on_weights(window: Window) -> None:
    """Takes out what rounding had done before it was seen. All ranks call it, after an audit that has passed."""
    for engine, usage in window.members.items():
        if engine in _unsteady:
            ranks = engine.mesh.tensor
            with engine.editing():
                for shard in map(engine.local_shard, _replicated(usage.params)):
                    message = shard.to(engine.mesh.device)
                    dist.broadcast(raw_bytes(message), ranks.job_ranks[0], ranks.group)
                    shard.copy_(message)


def _replicated(infos: list[ParamInfo]) -> list[ParamInfo]:
    """The engine averages the gradient of a parameter that it does not shard over all ranks anyway."""
    return [info for info in infos if info.trains and info.spec.is_sharded and info.split is None]


def _differ_by_rounding(engine: Engine, gradients: list[torch.Tensor]) -> bool:
    mesh = engine.mesh
    checksums = mesh.control.gather(_PLACE, digest([fingerprint(gradient) for gradient in gradients]))
    if all(checksum == checksums[rank - rank % mesh.tensor.size] for rank, checksum in enumerate(checksums)):
        return False
    means = [gradient.clone() for gradient in gradients]
    average(means, mesh, mesh.tensor)
    size = local_norm(means, mesh.device)
    error = local_norm([mean.sub_(own) for mean, own in zip(means, gradients, strict=True)], mesh.device)
    return not mesh.control.barrier(_PLACE, bool(error > _ROUNDING * size))[1]
