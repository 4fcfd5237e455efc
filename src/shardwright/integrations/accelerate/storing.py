"""The `Accelerator`'s methods that read and write weights and checkpoints."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import accelerate
from torch import nn

from shardwright.checkpoint.state import state_dict
from shardwright.distributed.world import current_world
from shardwright.engines.boundary import boundary_of
from shardwright.engines.full_tensors import holds_shards
from shardwright.integrations.accelerate import checkpoints
from shardwright.integrations.accelerate.settings import report_idle
from shardwright.transforms.wrappers import unwrap


class Storing(accelerate.Accelerator):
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
        report_idle("get_state_dict()", {"unwrap=False": not unwrap})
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

    def save_state(self, output_dir: Any = None, safe_serialization: bool = True, **kwargs: Any) -> Path:
        """Writes a checkpoint, in our format, of all that is prepared or registered.

        Every rank calls it. Under DDP the main rank may do so alone, unless checkpoints are named automatically.

        Args:
            output_dir: The folder. With automatic checkpoint naming it is the project's next one.
            safe_serialization: Has no effect: nothing is pickled.
            **kwargs: Those of DeepSpeed's `save_checkpoint`, of which only `exclude_frozen_parameters` has an effect.

        Returns:
            The checkpoint's folder.

        Example:
            accelerator.save_state("state")
        """
        trainable_only = bool(kwargs.pop("exclude_frozen_parameters", False))
        report_idle("save_state()", {"safe_serialization=False": not safe_serialization} | dict.fromkeys(kwargs, True))
        return checkpoints.save_state(self, output_dir, trainable_only)

    def load_state(
        self,
        input_dir: Any = None,
        load_kwargs: Any = None,
        strict: bool = True,
        map_location: Any = None,
        **kwargs: Any,
    ) -> None:
        """Restores one of our checkpoints, or an unsharded one of accelerate's. Every rank calls it.

        Args:
            input_dir: The folder. With automatic checkpoint naming, by default the project's newest.
            load_kwargs: Keywords for `torch.load`, for accelerate's files.
            strict: Whether the keys in accelerate's files must be exactly the model's.
            map_location: Has no effect: tensors go where their owners are.
            **kwargs: Of DeepSpeed's `load_checkpoint`: `load_module_strict`, `load_module_only`,
                `load_optimizer_states` and `load_lr_scheduler_states`. Others have no effect.

        Example:
            accelerator.load_state("state")
        """
        strict = kwargs.pop("load_module_strict", strict)
        wanted = {
            "optimizer": kwargs.pop("load_optimizer_states", True),
            "scheduler": kwargs.pop("load_lr_scheduler_states", True),
        }
        module_only = kwargs.pop("load_module_only", False)
        without = [kind for kind, is_wanted in wanted.items() if module_only or not is_wanted]
        report_idle("load_state()", {"map_location": map_location is not None} | dict.fromkeys(kwargs, True))
        checkpoints.load_state(self, input_dir, load_kwargs or {}, strict, without)
