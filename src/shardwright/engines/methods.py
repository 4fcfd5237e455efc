"""Which methods of a model are run as its forward is, and which of their arguments are inputs.

The model's own classes have all their methods run that way, whatever their names. Those that a library's base class
defines to store, load and configure a model are left alone.
"""

import inspect
from collections.abc import Mapping
from types import FunctionType

import torch
from torch import nn

from shardwright.engines.base import Engine, ParamInfo
from shardwright.errors import ShardwrightError
from shardwright.paths import display_path

_MANAGEMENT_CLASSES = {
    "transformers": "PreTrainedModel ModuleUtilsMixin EmbeddingAccessMixin PushToHubMixin PeftAdapterMixin "
    "DistributedMixin GenerationMixin ContinuousMixin".split(),
    "peft": "PeftModel PeftMixedModel BaseTuner LoraModel".split(),
    "diffusers": "ModelMixin ConfigMixin PushToHubMixin PeftAdapterMixin AttentionMixin CacheMixin "
    "FromOriginalModelMixin UNet2DConditionLoadersMixin FluxTransformer2DLoadersMixin "
    "SD3Transformer2DLoadersMixin".split(),
    "huggingface_hub": "ModelHubMixin PyTorchModelHubMixin".split(),
}
# The methods of those classes that compute with the tensors that they are given.
_COMPUTING = frozenset(
    "generate prepare_inputs_for_generation compute_transition_scores heal_tokens get_prompt "
    "get_extended_attention_mask invert_attention_mask get_head_mask".split()
)


def methods_of(kind: type[nn.Module]) -> list[str]:
    """Returns the names of the methods, besides `forward`, that may compute with the model."""
    managing = set(dir(nn.Module))
    for base in kind.__mro__:
        if base.__name__ in _MANAGEMENT_CLASSES.get(base.__module__.partition(".")[0], ()):
            managing |= vars(base).keys() - _COMPUTING
    names = []
    for name in dir(kind):
        is_special = name.startswith("__") and name.endswith("__")  # Python looks those up on the class
        if is_special or name in managing:
            continue
        method = inspect.getattr_static(kind, name, None)
        if isinstance(method, FunctionType) and not method.__module__.startswith("torch."):
            names.append(name)
    return names


class StateDicts:
    """Recognizes the state dicts of a model and of its submodules, by their keys and shapes."""

    def __init__(self, engine: Engine) -> None:
        self.entries: set[tuple[str, torch.Size]] = set()
        for info in (*engine.params, *engine.first_buffers):
            for fqn in info.fqns:
                steps = fqn.split(".")
                self.entries.update((".".join(steps[start:]), info.shape) for start in range(len(steps)))

    def found_in(self, value: object, depth: int = 3) -> bool:
        """Returns whether the value is such a state dict, or a mapping that holds one, as a checkpoint does."""
        if not isinstance(value, Mapping) or depth == 0:
            return False
        tensors = {key: item for key, item in value.items() if isinstance(item, torch.Tensor) and not item.is_nested}
        known = [key for key, tensor in tensors.items() if (key, tensor.shape) in self.entries]
        # One field of a batch may well be called `weight` or `mask`.
        if known and (len(known) == len(value) or any("." in key for key in known)):
            return True
        return any(self.found_in(item, depth - 1) for item in value.values())


def lost_edit(method: str, info: ParamInfo, reason: str) -> ShardwrightError:
    """Returns the refusal of an edit that cannot reach a sharded parameter."""
    return ShardwrightError(
        f"model.{method}() edits {display_path(info.path)} in place, and the edit would be lost: {reason}.",
        "Make the edit in the loop, inside `with sw.unsharded(model):`, or before prepare(). Or pass the new value to "
        f"load_state_dict({{{info.fqn!r}: value}}, strict=False) of the model, on every rank.",
    )
