"""The `Accelerator`'s `prepare` and its relatives, which send models and optimizers through our pipeline."""

from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import DummyOptim
from accelerate.utils.deepspeed import DeepSpeedSchedulerWrapper
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from shardwright._compat import accelerate_state
from shardwright.distributed.world import World
from shardwright.engines import DDP
from shardwright.engines.base import param_info_of
from shardwright.engines.boundary import engine_of
from shardwright.errors import ShardwrightError
from shardwright.integrations.accelerate import dummies, epochs, state
from shardwright.integrations.accelerate.meetings import Meetings
from shardwright.integrations.accelerate.settings import report_idle
from shardwright.integrations.accelerate.sharing import Sharing, require_same_layout
from shardwright.integrations.tp_plan import require_not_split
from shardwright.options import Options
from shardwright.pipeline import prepare_with
from shardwright.step import backward
from shardwright.step.gradients import GradientState
from shardwright.step.optimizer import stepper_of
from shardwright.step.scheduler import prepare_scheduler
from shardwright.transforms.wrappers import unwrap

# The options that leave a full copy of a model on each rank.
UNSHARDED: dict[str, Any] = {
    "engine": DDP.engine,
    **dict.fromkeys(("zero_stage", "offload", "shard_size")),
    **dict.fromkeys(("context_parallel", "tensor_parallel"), 1),
    "reshard": "auto",
}


class _Optimizer(AcceleratedOptimizer):
    """accelerate's wrapper decides when a step is due. The prepared optimizer inside it takes the step."""

    def __init__(self, optimizer: Optimizer, meetings: Meetings) -> None:
        super().__init__(optimizer, device_placement=False)
        self._meetings = meetings
        self.config_scheduler: Any = None  # one that DeepSpeed's engine would have built, and would step itself

    def step(self, closure: Any = None) -> Any:
        stepper = stepper_of(self.optimizer)
        if not self.gradient_state.sync_gradients:
            if stepper:
                stepper.window.defer()
            return None
        self._meetings.before_step()
        loss = self.optimizer.step() if closure is None else self.optimizer.step(closure)
        accelerate_state.set_step_was_skipped(self, bool(stepper and not stepper.window.stepped))
        if self.config_scheduler and not self.step_was_skipped:
            self.config_scheduler.step()
        return loss


class Preparing(Sharing):
    _settings: dict[str, Any]  # the options that were given outright
    _defaults: dict[str, Any]  # those of plugins and the launcher
    _options: Options
    _world: World
    _meetings: Meetings
    _plugins: tuple[Any, Any]  # FSDP's and DeepSpeed's
    _unbound: list[Optimizer]  # they came before their model
    _forced: bool  # whether the step counts as due, whatever accelerate's window says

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
        kept = [thing for thing, places in zip(args, placements, strict=True) if places is False]
        is_idle = any(isinstance(thing, (nn.Module, Optimizer)) for thing in kept)
        report_idle("prepare()", {"device_placement=False for a model or an optimizer": is_idle})
        built = dummies.build(
            args, self._options.sections, self.device, 1 if self.split_batches else self.num_processes
        )
        args = tuple(built.optimizers[thing] if isinstance(thing, DummyOptim) else thing for thing in args)
        done = self._run_pipeline(args, self._settings)
        for dummy, scheduler, optimizer in built.schedulers:
            prepared = self._step_with(scheduler, optimizer)
            if dummy is not None:
                done[id(dummy)] = prepared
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
            return self.prepare(model, device_placement=[device_placement])
        report_idle("prepare()", {"device_placement=False for a model or an optimizer": device_placement is False})
        return unwrap(self._run_pipeline([model], self._settings | UNSHARDED)[id(model)])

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
        return self.prepare(optimizer, device_placement=[device_placement])

    def prepare_data_loader(
        self, data_loader: Any, device_placement: Any = None, slice_fn_for_dispatch: Any = None
    ) -> Any:
        """Prepares one loader, as accelerate does.

        Args:
            data_loader: The loader.
            device_placement: Whether its batches go to the device.
            slice_fn_for_dispatch: With `dispatch_batches`, the function that cuts a batch into the ranks' shares.

        Returns:
            accelerate's loader, which yields this rank's share.

        Example:
            loader = accelerator.prepare_data_loader(loader)
        """
        loader = self._prepare_share(data_loader, device_placement, slice_fn_for_dispatch)
        epochs.meet_before_each_epoch(loader, self)
        return loader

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
        prepared = super().prepare_scheduler(scheduler)
        if type(prepared) is AcceleratedScheduler:
            self._count_steps(prepared)
        return prepared

    def _step_with(self, scheduler: Any, optimizer: Optimizer) -> DeepSpeedSchedulerWrapper:
        """Has each real step move the scheduler once, as DeepSpeed's engine does. The script's own calls do nothing."""
        wrappers = accelerate_state.optimizers_of(self)
        wrapper = next((each for each in wrappers if optimizer in (each, each.optimizer)), None)
        if wrapper is None:
            raise ShardwrightError("a DummyScheduler came without its optimizer.", "Pass both to one prepare().")
        wrapper.config_scheduler = scheduler
        prepared = DeepSpeedSchedulerWrapper(scheduler, wrapper)
        accelerate_state.schedulers_of(self).append(prepared)
        return prepared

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
        for model in map(unwrap, done.values()):  # accelerate too lists them unwrapped, and so its hooks get them
            if all(model is not other for other in known):
                known.append(model)
        for optimizer in optimizers:
            done[id(optimizer)] = next((w for w in wrappers if w.optimizer is optimizer), None)
            if done[id(optimizer)] is None:
                done[id(optimizer)] = _Optimizer(optimizer, self._meetings)
                wrappers.append(done[id(optimizer)])
        return done

    def _bind(self, models: list[nn.Module], optimizers: list[Optimizer], settings: dict[str, Any]) -> Any:
        if not models and not optimizers:
            return ()
        for model in models:
            require_not_split(model)
            if settings is self._settings:
                require_same_layout(model, self._mesh)
        results = prepare_with([*models, *optimizers, None], settings, self._defaults)
        self._keep_layout()
        for stepper in filter(None, map(stepper_of, optimizers)):
            stepper.window.is_due = lambda: self.sync_gradients or self._forced
            if stepper.window.scaler and self.scaler:
                stepper.window.scaler = self.scaler
        if models and settings is self._settings and (engine := engine_of(results[0])):
            state.publish(self, self._options, engine.capabilities.engine, self._world, *self._plugins)
        return results

    def free_memory(self, *objects: Any) -> Any:
        """Forgets all that was prepared, drops the gradients of a failed backward pass, and empties the device's cache.

        Args:
            *objects: Further objects to let go of.

        Returns:
            A `None` for each of them, to assign to their variables.

        Example:
            model, opt = accelerator.free_memory(model, opt)
        """
        self._meetings.end("free_memory()")
        _let_go_of_failed_step(self._world)
        self._unbound = []
        accelerate_state.forget_prepared(self)  # first, since accelerate collects garbage before it lets go of them
        return super().free_memory(*objects)


def _let_go_of_failed_step(world: World) -> None:
    """Drops the references that outlive a step which ran out of memory, so that one garbage collection frees it all."""
    reached = list(backward.running.members) if backward.running else []
    backward.recover()
    for member in reached:  # the script may keep its model for the next try, whose step would be refused
        if isinstance(member, GradientState):
            member.zero_grad(set_to_none=True)
    # The device's autograd thread holds the error, and through it the script's variables, until it takes up other work.
    with torch.inference_mode(False), torch.enable_grad():
        torch.zeros((), device=world.device, requires_grad=True).clone().backward()
