"""Lets the main rank read full tensors one at a time, in an order that it alone decides, while the others serve it."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch

from shardwright._compat.patching import patched
from shardwright.distributed.control import ControlChannel, digest
from shardwright.engines.base import ParamInfo, param_info_of
from shardwright.engines.full_tensors import full_value, is_shard
from shardwright.errors import ShardwrightError
from shardwright.nested import local_tensor
from shardwright.planning.tensor_info import TensorInfo

Source = ParamInfo | torch.Tensor
Fetch = Callable[[str], torch.Tensor]  # from a key to the full tensor, on the host


def source_of(tensor: torch.Tensor) -> Source:
    return param_info_of(tensor) or tensor


def run_on_main(
    control: ControlChannel, place: str, sources: Mapping[str, Source], work: Callable[[Fetch], Any]
) -> Any:
    """Runs `work` on the main rank, and returns its result there. All ranks call it, and all raise if it fails."""
    sharded = {key: str(tuple(value.shape)) for key, value in sources.items() if is_shard(value)}
    low, high = control.barrier(place, digest(sharded))
    if low != high:
        raise ShardwrightError(
            f"the ranks have given different weights to {place}.", "Pass the same model, or part of it, on every rank."
        )

    def fetch(key: str) -> torch.Tensor:
        source = sources[key]
        if key not in sharded:
            return fetch_locally(source)
        with patched(control, deadlock=None):  # now all ranks make the same calls
            control.broadcast(key)
            full = full_value(source)
        assert full is not None
        return full

    result = None
    with control.propagating_errors(place), torch.inference_mode(False), torch.no_grad():
        if control.rank == 0:
            # A barrier would meet the other ranks' wait for the next key.
            busy = ShardwrightError(
                f"{place} runs on rank 0 alone, so it cannot make a call that needs every rank.",
                "Make that call outside it.",
            )
            try:
                with patched(control, deadlock=busy) if control.size > 1 else nullcontext():
                    result = work(fetch)
            finally:
                control.broadcast(None)
        else:
            while (key := control.broadcast(None)) is not None:
                full_value(sources[key])
    return result


def fetch_locally(source: Source) -> torch.Tensor:
    """Returns an unsharded tensor on the host, in memory of its own if it lay in an engine's flat buffer."""
    tensor = local_tensor(source.tensor if isinstance(source, TensorInfo) else source).as_subclass(torch.Tensor)
    is_view = tensor.layout == torch.strided and tensor.untyped_storage().nbytes() > tensor.nbytes
    return tensor.to("cpu", copy=is_view)
