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

from shardwright._compat import accelerate_state
from shardwright.checkpoint.state import state_dict
from shardwright.distributed.world import current_world, world_on, world_size
from shardwright.engines import DDP
from shardwright.engines.base import param_info_of
from shardwright.engines.boundary import boundary_of, engine_of
from shardwright.engines.full_tensors import holds_shards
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
from shardwright.versions import warn_if_untested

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
        accelerate_state.set_step_was_skipped(self, bool(stepper and not stepper.window.stepped))
        return loss


class Accelerator(accelerate.Accelerator):
    """accelerate's `Accelerator`, whose models and optimizers go through `prepare`. It keeps accelerate's conventions.

    Args:
        *args: The arguments of `accelerate.Accelerator`.
        **kwargs: Its keywords, and the fields of `Options`, such as `engine` and `hidden`.

    Example:
        accelerator = sw.Accelerator(mixed_precision="bf16", engine="fsdp")
        model, opt, loader = accelerator.prepare(model, opt, loader)
    """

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
        warn_if_untested(self._world.is_main)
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
        """Makes models, optimizers, loaders and schedulers ready for this job. Every rank calls it.

        Args:
            *args: The objects. Any of another kind is passed through.
            device_placement: For each object, whether it goes to the device. Only a loader's entry has an effect.

        Returns:
            The prepared objects in the order given; a single one is not put in a tuple.

        Example:
            model, opt, loader = accelerator.prepare(model, opt, loader)
        """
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
            accelerate_state.mark_prepared(results[index])
        return results[0] if len(results) == 1 else tuple(results)

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        """Prepares one model.

        Args:
            model: The module.
            device_placement: Has no effect: the model is always placed.
            evaluation_mode: Whether to keep a full copy on each rank, whatever the engine, and return it unwrapped.

        Returns:
            The prepared model.

        Example:
            teacher = accelerator.prepare_model(teacher, evaluation_mode=True)
        """
        if not evaluation_mode:
            return self.prepare(model)
        unsharded = {"engine": DDP.engine, "zero_stage": None, "offload": None, "shard_size": None}
        return unwrap(self._run_pipeline([model], self._settings | unsharded)[id(model)])

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: Any = None) -> Any:
        """Prepares one optimizer, before or after its model.

        Args:
            optimizer: The optimizer.
            device_placement: Has no effect: optimizer state follows its parameters.

        Returns:
            accelerate's wrapper around it.

        Example:
            opt = accelerator.prepare_optimizer(opt)
        """
        return self.prepare(optimizer)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        """Prepares one learning-rate scheduler.

        Args:
            scheduler: A scheduler of a prepared optimizer.

        Returns:
            accelerate's wrapper around it.

        Example:
            sched = accelerator.prepare_scheduler(sched)
        """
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
        known, wrappers = accelerate_state.models_of(self), accelerate_state.optimizers_of(self)
        known += [model for model in done.values() if all(model is not other for other in known)]
        for optimizer in optimizers:
            done[id(optimizer)] = next((w for w in wrappers if w.optimizer is optimizer), None)
            if done[id(optimizer)] is None:
                done[id(optimizer)] = _Optimizer(optimizer, device_placement=False)
                wrappers.append(done[id(optimizer)])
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
        """Runs the backward pass of the loss divided by `gradient_accumulation_steps`, and scaled under fp16.

        Args:
            loss: This micro-batch's loss.
            **kwargs: The keywords of `Tensor.backward`.

        Example:
            accelerator.backward(loss)
        """
        if self._unbound:  # no model of theirs was prepared, so their tensors are synchronized by themselves
            self._bind([], self._unbound, self._settings)
            self._unbound = []
        steps = self.gradient_accumulation_steps
        run_backward(loss if steps == 1 else loss / steps, None, kwargs)

    def no_sync(self, model: Any) -> Any:
        """Puts off the reduction of gradients, where the engine can.

        Args:
            model: A prepared model.

        Returns:
            A context for a forward and a backward pass.

        Example:
            with accelerator.no_sync(model):
                accelerator.backward(model(batch).loss)
        """
        return getattr(model, "no_sync", nullcontext)()

    @staticmethod
    def trigger_sync_in_backward(model: Any) -> Any:
        """Does nothing, since gradients that no backward pass has reduced are reduced before the step.

        Args:
            model: A prepared model.

        Returns:
            An empty context.

        Example:
            with accelerator.trigger_sync_in_backward(model):
                accelerator.backward(loss)
        """
        return nullcontext()

    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> Any:
        """Does nothing while all ranks get equally many batches, and raises if they may not.

        Args:
            joinables: Has no effect.
            even_batches: Whether they do. By default, the accelerator's own setting.

        Returns:
            An empty context.

        Example:
            with accelerator.join_uneven_inputs([model]):
                train()
        """
        if self.num_processes > 1 and not (self.even_batches if even_batches is None else even_batches):
            raise unsupported("join_uneven_inputs", "Leave even_batches on.")
        return nullcontext()

    def autocast(self, autocast_handler: Any = None) -> Any:
        """Applies mixed precision to code outside the model.

        Args:
            autocast_handler: An `AutocastKwargs`, in place of the accelerator's own.

        Returns:
            A context, which is empty without mixed precision.

        Example:
            with accelerator.autocast():
                loss = criterion(logits, labels)
        """
        handler = autocast_handler or self.autocast_handler
        if not self.native_amp:
            return nullcontext()
        return torch.autocast(
            self.device.type, _AUTOCAST[self.mixed_precision], **(handler.to_kwargs() if handler else {})
        )

    @contextmanager
    def _as_if_due(self) -> Iterator[None]:
        """Treats the step as due, since accelerate clips whenever it is asked to, also while it accumulates."""
        self._forced = True
        try:
            yield
        finally:
            self._forced = False

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """Finishes reducing the gradients, and divides them by the fp16 loss scale.

        Args:
            optimizer: The optimizer, or a list of them, whose gradients are meant. By default, all that are prepared.

        Example:
            accelerator.unscale_gradients(opt)
        """
        if optimizer is None:
            optimizer = accelerate_state.optimizers_of(self)
        with self._as_if_due():
            clipping.finish_gradients(clipping.params_in(optimizer))

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> torch.Tensor | None:
        """Clips gradients by their global norm, on every engine. Every rank calls it.

        Args:
            parameters: A parameter, or an iterable of them.
            max_norm: The largest norm to allow.
            norm_type: The order of the norm, which may be `inf`.

        Returns:
            The norm before clipping.

        Example:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        """
        with self._as_if_due():
            return clipping.clip_by_norm(_with_gradients(parameters), float(max_norm), float(norm_type))

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        """Clamps each element of the gradients, on every engine. Every rank calls it.

        Args:
            parameters: A parameter, or an iterable of them.
            clip_value: The largest magnitude to allow.

        Example:
            accelerator.clip_grad_value_(model.parameters(), 1.0)
        """
        infos = clipping.params_in(_with_gradients(parameters))
        with self._as_if_due():
            clipping.finish_gradients(infos)
        for gradient in filter(torch.is_tensor, (info.engine.gradient(info) for info in infos)):
            gradient.clamp_(-clip_value, clip_value)

    # Weights and checkpoints

    def unwrap_model(self, model: nn.Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True) -> Any:
        """Takes the wrappers off a model.

        Args:
            model: A prepared model.
            keep_fp32_wrapper: False turns off the model's autocast, and the cast of its outputs to fp32, from now on.
            keep_torch_compile: Has no effect.

        Returns:
            The script's own module.

        Example:
            config = accelerator.unwrap_model(model).config
        """
        if not keep_fp32_wrapper and (boundary := boundary_of(model)):
            boundary.compute = replace(boundary.compute, autocast=len(boundary.param_dtypes) > 1, upcast=False)
        return unwrap(model)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """Collects a model's full tensors. Every rank calls it.

        Args:
            model: A prepared model.
            unwrap: Has no effect: the keys are always those of the script's own module.

        Returns:
            The state dict. If the engine shards parameters, only the main rank's has them, on the CPU.

        Example:
            weights = accelerator.get_state_dict(model)
        """
        return state_dict(model) if holds_shards(model) else self.unwrap_model(model).state_dict()

    def save_model(
        self, model: nn.Module, save_directory: Any, max_shard_size: int | str = "10GB", safe_serialization: bool = True
    ) -> None:
        """Writes a model's weights as accelerate does. With sharded weights, every rank calls it.

        Args:
            model: A prepared model, or a part of one.
            save_directory: The folder.
            max_shard_size: The size of one file.
            safe_serialization: False pickles the tensors.

        Returns:
            Nothing.

        Example:
            accelerator.save_model(model, "weights")
        """
        if not holds_shards(model):
            return super().save_model(model, save_directory, max_shard_size, safe_serialization)
        with current_world().control.propagating_errors("save_model()"):
            if self.is_main_process:
                super().save_model(model, save_directory, max_shard_size, safe_serialization)
            else:  # given no weights, accelerate would remove the main rank's files as those of an earlier save
                state_dict(model)

    def save_state(self, output_dir: Any = None, safe_serialization: bool = True) -> Path:
        """Writes a checkpoint, in our format, of all that is prepared or registered. Every rank calls it.

        Args:
            output_dir: The folder. With automatic checkpoint naming it is the project's next one.
            safe_serialization: Has no effect: nothing is pickled.

        Returns:
            The checkpoint's folder.

        Example:
            accelerator.save_state("state")
        """
        return checkpoints.save_state(self, output_dir)

    def load_state(
        self, input_dir: Any = None, load_kwargs: Any = None, strict: bool = True, map_location: Any = None
    ) -> None:
        """Restores one of our checkpoints, or an unsharded one of accelerate's. Every rank calls it.

        Args:
            input_dir: The folder. With automatic checkpoint naming, by default the project's newest.
            load_kwargs: Keywords for `torch.load`, for accelerate's files.
            strict: Whether the keys in accelerate's files must be exactly the model's.
            map_location: Has no effect: tensors go where their owners are.

        Example:
            accelerator.load_state("state")
        """
        checkpoints.load_state(self, input_dir, load_kwargs or {}, strict)

    def free_memory(self, *objects: Any) -> Any:
        """Forgets all that was prepared, and empties the device's cache.

        Args:
            *objects: Further objects to let go of.

        Returns:
            A `None` for each of them, to assign to their variables.

        Example:
            model, opt = accelerator.free_memory(model, opt)
        """
        self._unbound = []
        return super().free_memory(*objects)

    def wait_for_everyone(self) -> None:
        """Waits until every rank has made this call. After `timeout` it raises, and names the ranks that have not.

        Example:
            accelerator.wait_for_everyone()
        """
        self._world.barrier()

    def end_training(self) -> None:
        """Finishes the trackers. The process group stays until the exit, since a background save may need it.

        Example:
            accelerator.end_training()
        """
        for tracker in self.trackers:
            tracker.finish()


def _with_gradients(parameters: Any) -> list[torch.Tensor]:
    params = [parameters] if isinstance(parameters, torch.Tensor) else parameters
    return [param for param in params if param_info_of(param) or param.grad is not None]
