"""Starts DeepSpeed on our device and process group, with a stand-in for the optimizer.

Importing DeepSpeed fixes its device, so here and in `zero12` and `zero3` it is imported inside functions.
"""

import gc
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import nn

from shardwright._compat.patching import environment, patched
from shardwright._compat.probes import require, require_attributes

Config = dict[str, Any]  # what DeepSpeed's JSON file would hold

_accelerators: dict[str, Any] = {}  # by device type: those that DeepSpeed has had, since a script may have set its own


def select_device(device: torch.device) -> None:
    """Imports DeepSpeed quietly for this device. Left to itself, it picks one by the packages that it can import."""
    first = "deepspeed" not in sys.modules
    with environment(DS_ACCELERATOR=device.type):
        disabled = logging.root.manager.disable
        logging.disable(logging.WARNING)
        try:
            from deepspeed.accelerator import real_accelerator
        finally:
            logging.disable(disabled)
        current = real_accelerator.get_accelerator()
        _accelerators[current.device_name()] = current
        if current.device_name() != device.type:
            real_accelerator.ds_accelerator = _accelerators.get(device.type)
            try:
                real_accelerator.get_accelerator()
            finally:
                real_accelerator.ds_accelerator = real_accelerator.ds_accelerator or current
    warnings.filterwarnings("ignore", r"`torch\.distributed\.(all_gather_into|reduce_scatter)_tensor`", FutureWarning)
    logger = logging.getLogger("DeepSpeed")
    if first or logger.level == logging.WARNING:
        logger.setLevel(logging.ERROR)


@contextmanager
def starting(device: torch.device) -> Iterator[None]:
    """Lets DeepSpeed's objects be built inside the block, on the default process group."""
    select_device(device)
    import deepspeed

    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    with (
        environment(LOCAL_RANK=str(device.index or 0), RANK=str(rank), WORLD_SIZE=str(size)),
        # Its shared-memory collectives for CPU ranks take over a minute to compile, and gloo does the same.
        patched(sys.modules["deepspeed.comm.torch"], build_shm_op=do_nothing),
        _without_garbage_collection(),
    ):
        deepspeed.init_distributed(dist_init_required=False, verbose=False)
        yield


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """DeepSpeed makes dozens of lasting objects for each parameter, which the collector would scan again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def initialize(module: nn.Module, trained: list[torch.Tensor], config: Config) -> Any:
    """Returns a `DeepSpeedEngine` that neither steps nor ends a backward pass by itself."""
    import deepspeed

    dtypes = dict.fromkeys(param.dtype for param in trained)
    groups = [{"params": [param for param in trained if param.dtype == dtype]} for dtype in dtypes]
    stand_in = torch.optim.SGD(groups, lr=0.0) if trained else None
    # The ranks' parameters are equal already. The stand-in has no duplicates, and the search for them is quadratic.
    with patched(deepspeed.DeepSpeedEngine, _broadcast_model=do_nothing, _check_for_duplicates=do_nothing):
        engine = deepspeed.initialize(model=module, optimizer=stand_in, config=config, dist_init_required=False)[0]
    engine.module_forward_pre_hook.remove()
    engine.module_forward_post_hook.remove()
    if trained:
        engine.optimizer.unregister_grad_acc_post_hooks()
    return engine


def do_nothing(*_args: object, **_kwargs: object) -> None:
    """Stands in for a function of DeepSpeed that we skip."""


def import_for_checks() -> None:
    """Imports DeepSpeed for the CPU, unless it has a device already."""
    if "deepspeed" not in sys.modules:
        select_device(torch.device("cpu"))


def require_names(function: Any, *names: str) -> None:
    """Raises unless the function, which may be decorated, uses these attributes or globals.

    Assigning to a field that DeepSpeed has renamed, or patching a function that it no longer calls, would not raise.
    """
    functions, used = [function], set()
    while functions:
        current = functions.pop()
        used.update(current.__code__.co_names)
        cells = dict(zip(current.__code__.co_freevars, current.__closure__ or (), strict=True))
        if "func" in cells:  # its own decorators and torch's call the wrapped function so
            functions.append(cells["func"].cell_contents)
    for name in names:
        require(name in used, f"{function.__qualname__} uses {name}")


def check() -> None:
    import_for_checks()
    engine = import_module("deepspeed").DeepSpeedEngine
    require_attributes(import_module("deepspeed.accelerator.real_accelerator"), "ds_accelerator")
    require_attributes(import_module("deepspeed.comm.torch"), "build_shm_op")
    require_attributes(engine, "_broadcast_model", "_check_for_duplicates", "set_gradient_accumulation_boundary")
    require_names(engine.__init__, "module_forward_pre_hook", "module_forward_post_hook", "register_grad_acc_post_hook")
