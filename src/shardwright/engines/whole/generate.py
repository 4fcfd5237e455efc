"""Gathers sharded weights once for a whole call of `generate`, where they fit, and not once for each token."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from shardwright._compat.autograd import in_backward
from shardwright._compat.edits import EditWatch
from shardwright._compat.module_calls import CALL
from shardwright.distributed.mesh import Mesh
from shardwright.engines.base import Engine, ParamInfo
from shardwright.engines.boundary import Boundary, _takes_synced_gpus, boundary_of
from shardwright.engines.methods import lost_edit
from shardwright.engines.whole import values
from shardwright.engines.whole.suspension import Suspension, infos_in, shadowing
from shardwright.errors import ShardwrightError
from shardwright.transforms.override import Override

_SHARE_OF_FREE_MEMORY = 0.5  # the rest is left to the cache and the activations
_HINT = (
    "Its weights are sharded, so every rank must run the model, also to evaluate or generate. To generate on one "
    "rank alone, do it inside `with sw.unsharded(model):`, which all ranks enter."
)

_generating: set[Engine] = set()  # one model's `generate` calls another's, as peft's does


def gather_once_in_generate(engine: Engine) -> None:
    """Takes over the `generate` of the model, and of each model inside it."""
    for module in engine.module.modules():
        if callable(getattr(type(module), "generate", None)):
            _Generate(module, engine.module)


class _Generate(Override):
    def __init__(self, module: nn.Module, root: nn.Module) -> None:
        super().__init__(module, "generate")
        self.root = root

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        boundary = boundary_of(self.root)
        engine = boundary.engine if boundary else None
        if boundary is None or engine is None or engine in _generating or in_backward():
            return self.__wrapped__(*args, **kwargs)
        _generating.add(engine)
        try:
            with _whole_sequence(engine):
                if boundary.inside:
                    return self._run(boundary, engine, *args, **kwargs)
                return self._run_inner_model(boundary, engine, args, kwargs)
        finally:
            _generating.discard(engine)

    def _run_inner_model(self, boundary: Boundary, engine: Engine, args: Any, kwargs: Any) -> Any:
        """The script has called it past the boundary, so its inputs and autocast are left as on other engines."""
        try:
            with shadowing(boundary, inside=True):
                return engine.call("generate", partial(self._run, boundary, engine), args, kwargs)
        except BaseException as error:
            if not isinstance(error, ShardwrightError):  # after one of ours the ranks may have parted
                engine.abandon_forward()
            raise

    def _run(self, boundary: Boundary, engine: Engine, /, *args: Any, **kwargs: Any) -> Any:
        if not engine.capabilities.shards_params:  # a copy that was prepared again
            return self.__wrapped__(*args, **kwargs)
        engine.begin_gathering()
        infos = infos_in(engine.module)
        fits = _fits_on_all_ranks(infos, engine.mesh, boundary.compute.dtype if boundary.autocast_now else None)
        if boundary.has_peers and _takes_synced_gpus(self.module):
            # Ranks that gather for each token must all go on until the last has ended.
            kwargs["synced_gpus"] = False if fits else kwargs.get("synced_gpus", True)
        if not fits:
            return self.__wrapped__(*args, **kwargs)
        with ExitStack() as stack:
            _before_first_forward(engine.module, stack, lambda: stack.enter_context(_whole(engine, infos)))
            return self.__wrapped__(*args, **kwargs)


def _whole_sequence(engine: Engine) -> AbstractContextManager[None]:
    """Each rank of a context-parallel group generates from all tokens, with a cache of its own."""
    if engine.mesh.context.size == 1:
        return nullcontext()
    from shardwright.transforms.context_parallel import whole_sequence

    return whole_sequence(engine.module)


def _before_first_forward(model: nn.Module, stack: ExitStack, gather: Callable[[], object]) -> None:
    """Gathers at the first call of a module, unless gradients are on there: only the engine could reduce them."""
    tripwires = stack.enter_context(ExitStack())

    def first_call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        tripwires.close()
        if not torch.is_grad_enabled():
            gather()
        return getattr(module, CALL)(*args, **kwargs)

    for module in model.modules():
        tripwires.enter_context(shadowing(module, **{CALL: partial(first_call, module)}))


@contextmanager
def _whole(engine: Engine, infos: list[ParamInfo]) -> Iterator[None]:
    suspension, device = Suspension("generate()"), engine.mesh.device
    watches: dict[ParamInfo, EditWatch] = {}
    try:
        with torch.inference_mode(False), torch.no_grad():
            fulls = {info: values.allocate(info, device) for info in infos}
            values.gather_into(fulls)
            engines = list(dict.fromkeys([engine, *(info.engine for info in infos)]))
            suspension.add(engine.module, engines, fulls, device)
        suspension.lock()
        for info, whole in suspension.wholes.items():
            if whole.requires_grad:
                whole.register_hook(_refuse_gradient)
            if info.spec.is_sharded:
                watches[info] = EditWatch(whole)
                if engine.options.compile:  # the compiler must see plain parameters
                    watches[info].end()
        yield
    finally:
        for watch in watches.values():
            watch.end()
        suspension.resume()
    for info, watch in watches.items():
        if watch.take_edit():
            raise lost_edit("generate", info, "generate() runs on a gathered copy")


def _refuse_gradient(_gradient: torch.Tensor) -> None:
    raise ShardwrightError(
        "a backward pass has reached a generate() that began without gradients, and so ran on a copy of the weights.",
        "Run the model again on what it generated, or give the method another name.",
    )


def _fits_on_all_ranks(infos: list[ParamInfo], mesh: Mesh, autocast: torch.dtype | None) -> bool:
    needed = sum(info.nbytes for info in infos if info.spec.is_sharded)
    if autocast is not None:  # which keeps a narrowed copy of each weight that trains
        needed += sum(info.shape.numel() for info in infos if info.trains) * autocast.itemsize
    fits = needed <= _SHARE_OF_FREE_MEMORY * free_memory(mesh)
    return bool(mesh.control.barrier("generate()", fits, hint=_HINT, wait="wary")[0])


def free_memory(mesh: Mesh) -> int:
    """Returns the bytes that this rank can still allocate on its device, or 0 if that cannot be known."""
    device = mesh.device
    try:
        if device.type == "cpu":
            return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // mesh.world.local_size
        cached = torch.accelerator.memory_reserved(device.index) - torch.accelerator.memory_allocated(device.index)
        return torch.accelerator.get_memory_info(device.index)[0] + max(cached, 0)
    except (AttributeError, RuntimeError, ValueError):
        return 0
