"""`accelerate.Accelerator`, with models and optimizers sent through our pipeline."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import accelerate
import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from shardwright.checkpoint.state import state_dict
from shardwright.distributed.world import world_on, world_size
from shardwright.engines import DDP
from shardwright.engines.base import param_info_of
from shardwright.engines.boundary import boundary_of, engine_of, has_sharded_weights
from shardwright.integrations.accelerate import checkpoints, state
from shardwright.integrations.accelerate.settings import TRANSLATED, deepspeed_plugin, translate, unsupported
from shardwright.options import resolve
from shardwright.options.schema import require_known
from shardwright.pipeline import prepare_with
from shardwright.step import clipping
from shardwright.step.loss import run_backward
from shardwright.step.optimizer import stepper_of
from shardwright.step.scaler import Scaler
from shardwright.step.scheduler import prepare_scheduler
from shardwright.transforms.wrappers import unwrap

state.hide_broken_plugin()
_SIGNATURE = inspect.signature(accelerate.Accelerator.__init__)
_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


class _Optimizer(AcceleratedOptimizer):
    """accelerate's wrapper decides when a step is due. The prepared optimizer inside it takes the step."""

    def step(self, closure: Any = None) -> Any:
        stepper = stepper_of(self.optimizer)
        if not self.gradient_state.sync_gradients:
            if stepper:
                stepper.window.defer()
            return None
        loss = self.optimizer.step() if closure is None else self.optimizer.step(closure)
        self._is_overflow = bool(stepper and not stepper.window.stepped)
        return loss


class Accelerator(accelerate.Accelerator):
    """Takes accelerate's arguments and keeps its conventions. Options of `prepare` may be added as keywords."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        state.hide_broken_plugin()
        ours = {name: kwargs.pop(name) for name in list(kwargs) if name not in _SIGNATURE.parameters}
        for name in ours:
            require_known(name)
        arguments = dict(list(_SIGNATURE.bind(self, *args, **kwargs).arguments.items())[1:])
        said, implied = translate(arguments)
        engine = {"engine": DDP.engine} if world_size() > 1 else {}
        self._settings, self._defaults = said | ours, engine | state.earlier_precision() | implied
        self._options = options = resolve(self._settings, self._defaults)
        self._world = world_on(options.device, options.timeout)
        self._plugins = arguments.get("fsdp_plugin"), deepspeed_plugin(arguments)
        self._unbound: list[Optimizer] = []  # they came before their model
        self._forced = False

        plain = {name: value for name, value in arguments.items() if name not in TRANSLATED}
        if not plain.get("gradient_accumulation_plugin") and options.accumulate > 1:
            plain["gradient_accumulation_steps"] = options.accumulate
        with state.plain_start(self._world):
            super().__init__(**plain)
        self._settings["accumulate"] = 1  # windows are accelerate's
        state.publish(self.state, options, options.engine, self._world, *self._plugins)
        self.native_amp = options.precision in _AUTOCAST
        if options.precision == "fp16":
            self.scaler = Scaler()
            if handler := self.scaler_handler:
                names = ("growth_factor", "backoff_factor", "growth_interval")
                vars(self.scaler).update({name: getattr(handler, name) for name in names}, scale=handler.init_scale)

    # Preparing

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        placements = [None] * len(args) if device_placement is None else list(device_placement)
        if len(placements) != len(args):
            raise ValueError(f"`device_placement` needs one entry for each of the {len(args)} objects.")
        if dummies := {type(thing).__name__ for thing in args} & {"DummyOptim", "DummyScheduler"}:
            raise unsupported(min(dummies), "Build the optimizer and the scheduler in the script.")
        done = self._run_pipeline(args, self._settings)
        results = [done.get(id(thing), thing) for thing in args]
        for index, thing in enumerate(results):
            if isinstance(thing, torch.utils.data.DataLoader):
                results[index] = self.prepare_data_loader(thing, placements[index])
            elif isinstance(thing, torch.optim.lr_scheduler.LRScheduler):
                results[index] = self.prepare_scheduler(thing)
            else:
                continue
            results[index]._is_accelerate_prepared = True
        return results[0] if len(results) == 1 else tuple(results)

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        if not evaluation_mode:
            return self.prepare(model)
        whole = {"engine": DDP.engine, "zero_stage": None, "offload": None, "shard_size": None}
        return unwrap(self._run_pipeline([model], self._settings | whole)[id(model)])

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: Any = None) -> Any:
        return self.prepare(optimizer)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        if isinstance(scheduler, ReduceLROnPlateau):  # so that it gets the mean of the ranks' metrics
            prepare_scheduler(scheduler)
        return super().prepare_scheduler(scheduler)

    def _run_pipeline(self, things: Any, settings: dict[str, Any]) -> dict[int, Any]:
        models = [thing for thing in things if isinstance(thing, nn.Module)]
        optimizers = [t for t in things if isinstance(t, Optimizer) and not isinstance(t, AcceleratedOptimizer)]
        coming = {id(param) for model in models for param in model.parameters()}

        def has_model(optimizer: Optimizer) -> bool:
            return any(id(p) in coming or param_info_of(p) for group in optimizer.param_groups for p in group["params"])

        waiting = [*self._unbound, *optimizers]
        ready = [optimizer for optimizer in waiting if has_model(optimizer) or (models and optimizer in optimizers)]
        done = dict(zip(map(id, models), self._bind(models, ready, settings), strict=False))
        self._unbound = [optimizer for optimizer in waiting if optimizer not in ready]
        self._models += [model for model in done.values() if all(model is not other for other in self._models)]
        for optimizer in optimizers:
            done[id(optimizer)] = next((w for w in self._optimizers if w.optimizer is optimizer), None)
            if done[id(optimizer)] is None:
                done[id(optimizer)] = _Optimizer(optimizer, device_placement=False)
                self._optimizers.append(done[id(optimizer)])
        return done

    def _bind(self, models: list[nn.Module], optimizers: list[Optimizer], settings: dict[str, Any]) -> Any:
        if not models and not optimizers:
            return ()
        results = prepare_with([*models, *optimizers, None], settings, self._defaults)
        for stepper in filter(None, map(stepper_of, optimizers)):
            stepper.window.is_due = lambda: self.sync_gradients or self._forced
            if stepper.window.scaler and self.scaler:
                stepper.window.scaler = self.scaler
        if models and settings is self._settings and (engine := engine_of(results[0])):
            state.publish(self.state, self._options, engine.capabilities.engine, self._world, *self._plugins)
        return results

    # The step

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        if self._unbound:  # no model of theirs was prepared, so their tensors are synchronized by themselves
            self._bind([], self._unbound, self._settings)
            self._unbound = []
        steps = self.gradient_accumulation_steps
        run_backward(loss if steps == 1 else loss / steps, None, kwargs)

    def no_sync(self, model: Any) -> Any:
        return getattr(model, "no_sync", nullcontext)()

    @staticmethod
    def trigger_sync_in_backward(model: Any) -> Any:
        """Whatever was not reduced in a backward pass is reduced before the step."""
        return nullcontext()

    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> Any:
        if self.num_processes > 1 and not (self.even_batches if even_batches is None else even_batches):
            raise unsupported("join_uneven_inputs", "Leave even_batches on.")
        return nullcontext()

    def autocast(self, autocast_handler: Any = None) -> Any:
        handler = autocast_handler or self.autocast_handler
        if not self.native_amp:
            return nullcontext()
        return torch.autocast(
            self.device.type, _AUTOCAST[self.mixed_precision], **(handler.to_kwargs() if handler else {})
        )

    @contextmanager
    def _as_if_due(self) -> Iterator[None]:
        """accelerate clips whenever it is asked to, also inside a window."""
        self._forced = True
        try:
            yield
        finally:
            self._forced = False

    def unscale_gradients(self, optimizer: Any = None) -> None:
        with self._as_if_due():
            clipping.finish_gradients(clipping.params_in(self._optimizers if optimizer is None else optimizer))

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> torch.Tensor | None:
        with self._as_if_due():
            return clipping.clip_by_norm(_with_gradients(parameters), float(max_norm), float(norm_type))

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        infos = clipping.params_in(_with_gradients(parameters))
        with self._as_if_due():
            clipping.finish_gradients(infos)
        for gradient in filter(torch.is_tensor, (info.engine.gradient(info) for info in infos)):
            gradient.clamp_(-clip_value, clip_value)

    # Weights and checkpoints

    def unwrap_model(self, model: nn.Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True) -> Any:
        if not keep_fp32_wrapper and (boundary := boundary_of(model)):
            boundary.compute = replace(boundary.compute, autocast=len(boundary.weight_dtypes) > 1, upcast=False)
        return unwrap(model)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        return state_dict(model) if has_sharded_weights(model) else self.unwrap_model(model).state_dict()

    def save_state(self, output_dir: Any = None, safe_serialization: bool = True) -> Path:
        return checkpoints.save_state(self, output_dir)

    def load_state(
        self, input_dir: Any = None, load_kwargs: Any = None, strict: bool = True, map_location: Any = None
    ) -> None:
        """Opens our checkpoints and accelerate's unsharded ones. Tensors go where their owners are."""
        checkpoints.load_state(self, input_dir, load_kwargs or {}, strict)

    def free_memory(self, *objects: Any) -> Any:
        self._unbound = []
        return super().free_memory(*objects)

    def wait_for_everyone(self) -> None:
        self._world.barrier()

    def end_training(self) -> None:
        """The process group is left to the end of the process, where a background save may still need it."""
        for tracker in self.trackers:
            tracker.finish()


def _with_gradients(parameters: Any) -> list[torch.Tensor]:
    params = [parameters] if isinstance(parameters, torch.Tensor) else parameters
    return [param for param in params if param_info_of(param) or param.grad is not None]
