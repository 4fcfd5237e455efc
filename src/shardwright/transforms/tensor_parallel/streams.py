"""The random stream of a split region, where ranks hold other heads and must draw other masks."""

from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from shardwright.distributed.control import digest
from shardwright.distributed.mesh import Mesh


def keeping_draws() -> Any:
    """A checkpoint's `context_fn` for the compiler, under which it keeps the results of operators that may draw.

    To repeat them it would save a random state, which torch 2.13 then mistakes for a DTensor's mesh.
    """
    return create_selective_checkpoint_contexts(_keep_if_seeded)


def _keep_if_seeded(_context: Any, operator: Any, *_: Any, **__: Any) -> CheckpointPolicy:
    is_seeded = torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())
    return CheckpointPolicy.MUST_SAVE if is_seeded else CheckpointPolicy.PREFER_RECOMPUTE


class OwnStream:
    """Takes the place of the device's stream. Its seed is drawn from the host's, so a recomputation repeats it."""

    def __init__(self, mesh: Mesh) -> None:
        self.device, self.rank = mesh.device, mesh.batch.rank
        self.shared: torch.Tensor | None = None  # the state that waits meanwhile

    @torch.compiler.disable
    def begin(self) -> None:
        seed = digest((int(torch.randint(1 << 62, (), device="cpu")), self.rank))
        if self.device.type == "cpu":
            self.shared = torch.get_rng_state()
            torch.default_generator.manual_seed(seed)
        else:
            self.shared = self._backend.get_rng_state(self.device)
            self._backend.manual_seed(seed)

    @torch.compiler.disable
    def end(self) -> None:
        if self.shared is None:
            return
        if self.device.type == "cpu":
            torch.set_rng_state(self.shared)
        else:
            self._backend.set_rng_state(self.shared, self.device)
        self.shared = None

    @property
    def _backend(self) -> Any:
        return torch.get_device_module(self.device)
