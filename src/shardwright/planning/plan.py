"""The plan: what `prepare` will do, as a value."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from shardwright.distributed.mesh import Mesh
from shardwright.options import Options
from shardwright.planning.capabilities import Capabilities
from shardwright.planning.dtypes import Compute
from shardwright.planning.shared_memory import Overlap
from shardwright.planning.survey import Survey
from shardwright.planning.tensor_info import TensorInfo


@dataclass(frozen=True)
class Peak:
    """When a step needs the most, and the bytes that a rank then holds beside weights and optimizer state."""

    when: str
    gradients: int
    buffers: int  # the engine's: gathered weights, and what its collectives send and receive
    activations: int
    step: int = 0  # the optimizer's temporaries

    @property
    def added(self) -> int:
        return self.gradients + self.buffers + self.activations + self.step


@dataclass(frozen=True)
class Memory:
    """Bytes on one rank's device."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    host: int = 0  # what offload keeps off the device
    step: int = 0  # whole tensors that an optimizer holds under FSDP during its step, when activations are gone

    # These need an example.
    activations: int = 0  # at their most, with the temporaries of the forward and backward passes
    peak: int = 0  # of a whole step
    at_peak: Peak | None = None

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer

    @property
    def needed(self) -> int:
        return self.peak or self.total + self.step


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """What else tracing an example has shown."""

    outputs: int  # bytes that the model returns beside its loss, which the peak holds only until the backward pass
    taken: int  # bytes of the device that are in use already
    estimates: tuple[str, ...]  # sentences on what could not be traced
    like_a_gpu: bool = False  # it was traced on the CPU, for a GPU that is not here
    largest_batches: dict[str, int] = field(default_factory=dict)  # by the engine's label
    advice: str = ""  # if it does not fit with room to spare


@dataclass(frozen=True, kw_only=True)
class Region:
    """Under tensor parallelism, the code from column layers to their row layer. It sees a rank's heads or features."""

    owner: str  # the FQN of the innermost module whose call holds it all
    columns: tuple[str, ...]  # in the order of their calls. Each is a linear layer, or peft's wrapper around one.
    row: str
    sections: tuple[tuple[int, ...], ...] = ()  # of each column's output: one, or those of a fused projection
    divided: tuple[tuple[str, str], ...] = ()  # a module's FQN and a count in it: `n_head`, or `config.num_heads`
    # Replicated parameters that act in it, each with the dimension, if any, of which a rank uses only its part.
    summed: tuple[tuple[str, int | None], ...] = ()
    fits_shapes: bool = False  # its code reshapes by sizes that no attribute holds, such as its input's width
    draws: bool = False  # it has dropout
    has_heads: bool = False


@dataclass(eq=False, kw_only=True)
class ModelPlan:
    survey: Survey
    compute: Compute
    blocks: tuple[str, ...]  # their FQNs
    adopted: list[TensorInfo]  # hidden parameters that join the optimizer
    frozen: list[TensorInfo]  # hidden parameters that no optimizer of the call holds
    recomputed: tuple[str, ...] = ()  # the blocks whose activations are computed again in the backward pass
    # After what each group's gathered weights are freed, by the block's FQN. The root's is empty.
    reshard: dict[str, str] = field(default_factory=dict)
    styles: dict[str, str] = field(default_factory=dict)  # how tensor parallelism runs a layer, by the layer's FQN
    layouts: dict[str, Any] = field(default_factory=dict)  # how context parallelism splits a block, by its FQN
    regions: list[Region] = field(default_factory=list)
    unsplit: dict[str, str] = field(default_factory=dict)  # why tensor parallelism leaves a layer replicated
    overwritten: set[str] = field(default_factory=set)  # columns whose outputs the model changes in place
    keeps_device_map: bool = False
    overlaps: list[Overlap] = field(default_factory=list)  # those that stay in place
    warnings: list[str] = field(default_factory=list)

    @property
    def tensors(self) -> list[TensorInfo]:
        return self.survey.tensors

    @property
    def block_modules(self) -> list[nn.Module]:
        return [self.survey.by_fqn[fqn] for fqn in self.blocks]


@dataclass(eq=False, kw_only=True)
class Plan:
    options: Options
    capabilities: Capabilities  # of the chosen engine
    reason: str  # why this engine
    mesh: Mesh
    models: list[ModelPlan]
    memory: Memory
    alternatives: dict[str, Memory | str]  # each engine's memory, or why it cannot run this
    forecast: Forecast | None = None

    @property
    def ranks(self) -> int:
        return self.mesh.job.size

    @property
    def device(self) -> torch.device:
        return self.mesh.device

    @property
    def capacity(self) -> int | None:
        """The bytes on the smallest rank's device, if it tells them."""
        return self.mesh.world.memory

    @property
    def fits(self) -> bool:
        taken = self.forecast.taken if self.forecast else 0
        return self.capacity is None or self.memory.needed + taken <= self.capacity
