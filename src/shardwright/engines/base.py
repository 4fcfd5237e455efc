"""The protocol that every engine implements. The defaults are those of an engine that keeps everything whole."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn

from shardwright.distributed.mesh import Mesh
from shardwright.engines.additions import Additions
from shardwright.engines.buffers import Buffers
from shardwright.engines.contents import Contents
from shardwright.loading.place import Staged
from shardwright.nested import local_tensor
from shardwright.planning.plan import ModelPlan, Plan
from shardwright.planning.tensor_info import TensorInfo

ParamInfo = TensorInfo["Engine"]  # the record of a parameter that an engine runs

all_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()
# By the tensor's id. torch's WeakIdKeyDictionary would make and compare a reference at each of the many lookups.
_infos: "dict[int, tuple[weakref.ref[torch.Tensor], weakref.ref[ParamInfo]]]" = {}


def register_alias(tensor: torch.Tensor, info: ParamInfo) -> None:
    """Makes `param_info_of` know a tensor that stands for the parameter."""
    _infos[id(tensor)] = weakref.ref(tensor, partial(_infos.pop, id(tensor))), weakref.ref(info)


def forget_alias(tensor: torch.Tensor) -> None:
    del _infos[id(tensor)]


def param_info_of(tensor: torch.Tensor) -> ParamInfo | None:
    """Returns the record of a prepared parameter, also for the tensor that it replaced or a gathered copy of it."""
    references = _infos.get(id(tensor))
    return references[1]() if references else None


class GradientReports(Protocol):
    """What an engine and its model tell the owner of gradient state, which is `step.gradients.GradientState`."""

    running: bool  # a backward pass is adding to the model's gradients

    def watch(self) -> None: ...

    def attach(self, info: ParamInfo, leaf: torch.Tensor) -> torch.autograd.graph.Node: ...

    @staticmethod
    def own_share(gradient: torch.Tensor) -> torch.Tensor: ...

    def arrive(self, index: int, gradient: torch.Tensor | None, is_mean: bool = False) -> torch.Tensor | None: ...

    def before_forward(self, inputs: object) -> None: ...

    def after_forward(self, output: object) -> None: ...

    def reach(self, again: bool) -> None: ...

    def reduce_early(self) -> None: ...

    def zero_grad(self, set_to_none: bool) -> bool: ...

    def no_sync(self) -> AbstractContextManager[None]: ...


class ChangeTracker(Protocol):
    """Follows what the script does to a prepared model. `step.changes.Changes` implements it."""

    def follow(self) -> None:
        """Adopts or refuses each change. All ranks call it."""

    def require_in_place(self) -> None:
        """Refuses a change that a forward pass would undo, without any exchange."""


class Engine:
    """Runs one model on the mesh. A subclass overrides what its library does otherwise."""

    gradient_state: GradientReports  # set before `wrap`
    additions: Additions  # set before `wrap`
    changes: ChangeTracker  # set after `wrap`
    defers_reduction = False  # a backward pass without `sync` leaves each rank's own gradients
    holds_storage = False  # the weights must stay in the memory that the engine gave them

    def __init__(self, model: ModelPlan, plan: Plan) -> None:
        self.module, self.options = model.survey.root, plan.options
        self.capabilities, self.mesh = plan.capabilities, plan.mesh
        self.plan = replace(plan, models=[])
        self.params: list[ParamInfo] = []
        self.borrowed: list[ParamInfo] = []  # run by another engine: shared with an earlier model, or added later
        self.adopter: weakref.ref[Engine] | None = None  # of the model that this engine's weights were added to
        self.contents = Contents(model.survey.root)
        self.first_buffers = [info for info in model.tensors if info.fqns and info.kind == "buffer"]
        self.buffers = Buffers(self.contents, self.mesh)
        self.removed: set[ParamInfo] = set()  # no longer in the model
        self.handed_over: set[ParamInfo] = set()  # still in it, but run by another engine now
        self.revision = 0  # counts changes to the model since `prepare`
        self.views: dict[ParamInfo, torch.Tensor] = {}  # where whole weights must lie, in the engine's flat buffers
        self.prepared: nn.Module = self.module
        all_engines.add(self)

    # Preparing

    @classmethod
    def check(cls, mesh: Mesh) -> None:
        """Refuses what only the running engine can tell, before anything has changed. All ranks call it."""

    def wrap(self, model: ModelPlan, staged: Staged) -> None:
        """Takes over the placed model. `staged` holds this rank's shard of each sharded parameter."""
        self.enlist(model)

    def enlist(self, model: ModelPlan) -> None:
        """Takes on the model's parameters, but for those that another engine runs already."""
        for info in model.tensors:
            if info.kind != "parameter":
                continue
            if (earlier := param_info_of(info.tensor)) is not None:
                self.borrowed.append(earlier)
                continue
            info.engine, info.index = self, len(self.params)
            info.grad_spec = info.optim_spec = info.spec
            info.optim_shard = info.tensor
            register_alias(info.tensor, info)
            self.params.append(info)

    @property
    def trained(self) -> list[ParamInfo]:
        return [info for info in self.params if info.trains]

    # Forward and backward

    def call(self, name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs a call that the script has made to the model or to one of its methods."""
        return method(*args, **kwargs)

    def call_method(
        self, name: str, method: Callable[..., Any], args: Any, kwargs: Any, before_gathering: Callable[[], None]
    ) -> Any:
        """Runs a method that may not use the sharded parameters, and calls `before_gathering` if it turns out to."""
        raise NotImplementedError

    def begin_gathering(self) -> None:
        """Says that a method which `call_method` is running uses the parameters, in a way that no hook would see."""

    def abandon_forward(self) -> None:
        """Cleans up after a call that raised."""

    def leaves(self) -> Iterable[tuple[ParamInfo, torch.Tensor]]:
        """Returns the tensors to which autograd gives the gradients, each with its parameter."""
        return ((info, info.tensor) for info in self.params)

    def align(self) -> None:
        """Waits for the ranks that are at other collectives of the backward pass, if the engine lets ranks part."""

    def begin_backward(self, sync: bool) -> None:
        """Gets ready for the first gradient of a backward pass. Without `sync`, reducing may be put off."""

    def stop_deferring(self) -> bool:
        """Reduces what was put off, and has the pass that begins reduce too. Returns False if the engine cannot."""
        return False

    def takes_sparse(self, info: ParamInfo) -> bool:
        """Whether the weight's gradient may be sparse."""
        return self.capabilities.one_process

    def on_gradient(self, info: ParamInfo, gradient: torch.Tensor | None, repeated: bool) -> torch.Tensor | None:
        """Returns what to add to `.grad`. Under reentrant checkpointing, one weight can get several in a pass."""
        return gradient

    def end_backward(self, sync: bool, arrived: set[int]) -> None:
        """Reduces what is left after the last gradient. A parameter that got none on this rank counts as zeros."""

    def after_backward(self) -> None:
        """Finishes the reduction, once the autograd callbacks that `end_backward` queued have run."""

    def count_sent(self, arrived: set[int]) -> int:
        """Returns how far a backward pass that raised had got with its collectives; 0 if it had started none."""
        return 0

    def abandon_backward(self, arrived: set[int]) -> None:
        """Cleans up after a backward pass that raised. Each parameter that it reached keeps some `.grad`."""

    # The step

    def reduce_deferred(self) -> None:
        """Reduces what the last backward pass left, if the engine `defers_reduction`."""

    def forget_deferred(self, indexes: set[int]) -> None:
        """Drops what these parameters, whose gradients are being cleared, have waiting outside `.grad`."""

    def reduce_assigned(self, infos: list[ParamInfo], after_backward: bool) -> None:
        """Reduces or refuses gradients that the script has assigned to `.grad`."""

    def note_views(self) -> None:
        """Remembers where in the engine's flat buffers the parameters lie."""
        self.views = {info: info.tensor.detach() for info in self.trained}

    def restore_views(self) -> None:
        """Puts back the parameters that an assignment to `.data` has taken out of those buffers."""
        moved = [info for info, view in self.views.items() if info.tensor.data_ptr() != view.data_ptr()]
        buffers = {id(self.views[info].untyped_storage()) for info in moved}
        for info in moved:
            if id(info.tensor.untyped_storage()) in buffers:  # another parameter's place, which may be written first
                info.tensor.data = info.tensor.detach().clone()
        for info in moved:
            self.views[info].data.copy_(info.tensor.detach())
            info.tensor.data = self.views[info]

    def gradient(self, info: ParamInfo) -> torch.Tensor | None:
        """Returns the local shard of `info.grad_spec` as a plain tensor, or None if this rank has none."""
        gradient = info.tensor.grad
        if gradient is None or gradient.is_sparse:  # writing to a sparse tensor's alias would not reach the tensor
            return gradient
        return local_tensor(gradient)

    def gradients(self, infos: Iterable[ParamInfo]) -> list[torch.Tensor]:
        return [gradient for info in infos if (gradient := self.gradient(info)) is not None]

    def clear_gradients(self, infos: Iterable[ParamInfo], set_to_none: bool = True) -> None:
        for info in infos:
            if set_to_none:
                info.tensor.grad = None
            elif (gradient := self.gradient(info)) is not None:
                gradient.zero_()

    def wait_for_uploads(self) -> None:
        """Waits for offloaded shards that are on their way to the device, before the host writes to them."""
        if self.options.offload == "all" and self.mesh.device.type != "cpu":
            torch.accelerator.synchronize(self.mesh.device)

    def stepping(self) -> AbstractContextManager[None]:
        """Surrounds an optimizer's step. Afterwards the model computes with the new values."""
        return nullcontext()

    def counting_edits(self, info: ParamInfo) -> AbstractContextManager[Callable[[], int]]:
        """Inside `stepping`, yields a count of the script's edits to a sharded parameter and to its gradient."""
        raise NotImplementedError

    def present_state(self, state: Mapping[Any, Any], to_script: bool) -> None:
        """Gives the tensors in an optimizer's state the class that the script, or else its step, works on."""

    # State, by weight

    def local_shard(self, info: ParamInfo) -> torch.Tensor:
        """Returns what `info.spec` gives this rank, in any shape. It may be written to inside `editing`."""
        return local_tensor(info.tensor)

    def editing(self) -> AbstractContextManager[None]:
        """Surrounds writes to `local_shard`."""
        return nullcontext()

    def confirm_edits(self) -> None:
        """Raises unless all ranks have made the edits to shards that this one has, since the last call."""

    def as_state(self, info: ParamInfo, elements: torch.Tensor) -> torch.Tensor:
        """Returns the local shard of `info.optim_spec` in the form that optimizer state has."""
        assert info.optim_shard is not None
        return elements.view(local_tensor(info.optim_shard).shape)

    def as_shared_state(self, info: ParamInfo, whole: torch.Tensor) -> torch.Tensor:
        """Returns optimizer state of another shape than its parameter's in the form that the step can use."""
        return whole
