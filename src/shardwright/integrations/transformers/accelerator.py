"""The accelerator inside our Trainers. It prepares on any engine, and shows Trainer and TRL plain data parallelism.

Were they to see a plugin, they would wrap, load and save with FSDP's or DeepSpeed's own calls.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import recursively_apply
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from shardwright._compat import accelerate_state
from shardwright._compat import trainer as private
from shardwright._compat.patching import patched
from shardwright.checkpoint.stand_in import own_class
from shardwright.engines.boundary import engine_of
from shardwright.integrations.accelerate import Accelerator
from shardwright.integrations.accelerate.preparing import UNSHARDED
from shardwright.integrations.accelerate.sharing import require_same_layout
from shardwright.integrations.transformers import stages
from shardwright.integrations.transformers.arguments import LEFT_TO_TRAINER, may_shard_weights
from shardwright.integrations.transformers.models import make_plain
from shardwright.options import Options
from shardwright.options.reading import warn_once
from shardwright.pipeline import prepare_with
from shardwright.planning.example import Example
from shardwright.transforms.wrappers import unwrap

_REPLICATED = UNSHARDED | {"comm_hook": None}
# These describe the trained model, and not a reference or reward model beside it.
_OF_THE_POLICY: dict[str, Any] = {
    "hidden": {},
    "dtypes": {},
    "blocks": None,
    "activation_checkpointing": False,
    "find_unused": False,
}


@dataclass(frozen=True, kw_only=True)
class TailStep:
    """A step at the end of an evaluation, in which only the first ranks have new samples. The rest repeat rank 0's."""

    ranks: int
    rows: int  # of each rank's batch
    items: torch.Tensor | None  # what this step's summed losses are divided by, if Trainer counts tokens


class TrainerAccelerator(Accelerator):
    """Our `Accelerator`, as a Trainer needs it.

    Args:
        options: The resolved options.
        settings: Those that were given outright.
        defaults: Those that the `TrainingArguments` imply.
        **kwargs: What Trainer passes to accelerate about loaders and accumulation.
    """

    _may_show_sizes = False

    def __init__(self, options: Options, settings: Mapping[str, Any], defaults: Mapping[str, Any], **kwargs: Any):
        job = {"device": options.device, "timeout": options.timeout, "precision": options.precision}
        super().__init__(**kwargs, **job, **_REPLICATED, **LEFT_TO_TRAINER)
        self._arrange_ranks(options, self._world, shows_sizes=False)
        self.mesh = self._mesh
        self.options = options
        self.sections = options.sections  # of a DeepSpeed config, which the trainer builds
        self._options = replace(self._options)  # a copy has none, so the parent does not warn that they are unused
        self._restore_shared = private.remember_states()
        self.settings, self.defaults = {**settings, **LEFT_TO_TRAINER}, defaults
        self.may_shard_weights = may_shard_weights(options)
        self.policy: nn.Module | None = None  # the trainer's own model
        self.example: Example | None = None  # of that model's micro-batches
        self.tail_step: TailStep | None = None
        self.is_saving = self.is_checkpointing = False
        self.deferred_load: Any = None  # loads a checkpoint's weights, for a model that was on the meta device
        self.resumed_streams: dict[str, Any] | None = None  # of random numbers, until Trainer asks for them

    def restore_state(self) -> None:
        """Puts back what all accelerators share, as it was when this one was built."""
        self._restore_shared()
        self._keep_layout()

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        """Sends models and optimizers through the pipeline, and leaves the rest to the parent class."""
        things = [thing.optimizer if isinstance(thing, AcceleratedOptimizer) else thing for thing in args]
        ours = [thing for thing in things if isinstance(thing, (nn.Module, Optimizer))]
        if any(isinstance(thing, Optimizer) for thing in ours):
            for engine in filter(None, (engine_of(thing) for thing in ours if isinstance(thing, nn.Module))):
                stages.require_same_options(engine, self.options, self.defaults)
                stages.follow_unfreezing(engine.module)
        prepared = dict(zip(map(id, ours), self._through_pipeline(ours, self.settings), strict=True))
        results = []
        for thing, placement in zip(things, device_placement or [None] * len(things), strict=True):
            if isinstance(thing, nn.Module):
                results.append(prepared[id(thing)])
            else:
                results.append(super().prepare(thing, device_placement=[placement]))
        return results[0] if len(results) == 1 else tuple(results)

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        """Prepares the trainer's model for good, also to evaluate. Any other that is only evaluated is frozen."""
        if not evaluation_mode:
            return self.prepare(model)
        if unwrap(model) is self.policy or engine_of(model):
            return unwrap(self.prepare(model))
        trained = set(self.policy.parameters()) if self.policy is not None else set()
        for param in set(model.parameters()) - trained:
            param.requires_grad_(False)
        settings = self.settings | _OF_THE_POLICY
        if not any(param.is_meta for param in model.parameters()):
            settings |= {"weights": None, "fresh": ()}
        if not self.may_shard_weights:
            settings |= _REPLICATED
        return unwrap(self._through_pipeline([model], settings)[0])

    def _through_pipeline(self, things: list[Any], settings: Mapping[str, Any]) -> list[Any]:
        if not things:
            return []
        for thing in things:
            if isinstance(thing, nn.Module):
                require_same_layout(thing, self.mesh)
                stages.require_no_prepared_part(thing)
                make_plain(thing, self.device)
        is_new_policy = any(
            isinstance(thing, nn.Module) and thing is self.policy and not engine_of(thing) for thing in things
        )
        *results, _ = prepare_with([*things, None], settings, self.defaults, self.example if is_new_policy else None)
        known = accelerate_state.models_of(self)
        for model in (each for each in results if isinstance(each, nn.Module) and each not in known):
            known.append(model)
            if isinstance(model, FSDPModule):
                private.set_class_name(model, own_class(model).__name__)
        return results

    def prepare_data_loader(self, data_loader: DataLoader[Any], *args: Any, **kwargs: Any) -> Any:
        """Prepares a loader, and gives all ranks equally many batches even where `even_batches` is off."""
        batches = data_loader.batch_sampler
        if self.even_batches or self.split_batches or getattr(batches, "drop_last", False):
            return super().prepare_data_loader(data_loader, *args, **kwargs)
        if not hasattr(data_loader.dataset, "__len__") or len(data_loader) % self.num_processes == 0:
            return super().prepare_data_loader(data_loader, *args, **kwargs)
        warn_once(
            f"even_batches is off, but {len(data_loader)} batches do not divide among {self.num_processes} ranks, so "
            "the last step is filled with the first samples. dataloader_drop_last=True leaves that step out."
        )
        with patched(self, even_batches=True):
            return super().prepare_data_loader(data_loader, *args, **kwargs)

    def gather_new(self, tensors: Any) -> Any:
        """Gathers from the ranks that have new samples."""
        gathered, step = self.gather(tensors), self.tail_step
        if step is None:
            return gathered
        return recursively_apply(lambda rows: rows[: len(rows) // self.num_processes * step.ranks], gathered)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Gathers from all ranks, without the samples that only fill up the end of an evaluation."""
        step = self.tail_step
        if step is None:
            return super().gather_for_metrics(input_data, use_gather_object)
        with patched(self.gradient_state.active_dataloader, remainder=0):
            gathered = super().gather_for_metrics(input_data, use_gather_object)

        def without_repeats(values: Any) -> Any:
            return values[: min(len(values) // self.num_processes, step.rows) * step.ranks]

        try:
            if not use_gather_object:
                return recursively_apply(without_repeats, gathered, error_on_other_type=True)
        except TypeError:  # as accelerate finds out that it has other objects than tensors
            pass
        return without_repeats(gathered)
