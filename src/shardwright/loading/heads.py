"""Tells a transformers model's task head from its body, so that a file that was saved for another task can fill it."""

from collections.abc import Iterable

from torch import nn

_POOLER = "pooler"  # it lies in the body, but models such as BERT build it only for the tasks that use it


def is_transformers_model(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


class Anatomy:
    """One model's parts. `keys` are those of its state dict, and `filled` those of them that the file supplies."""

    def __init__(self, model: nn.Module, keys: Iterable[str], filled: set[str]) -> None:
        self.keys, self.filled = list(keys), filled
        self.prefix = str(model.base_model_prefix)
        self.body = _body_of(model)
        self.head = [key for key in self.keys if self.body and _first(key) not in self.body]
        # A file that was saved from the body alone has no prefix before these.
        self.in_body = {_first(self._unprefixed(key)) for key in set(self.keys) - set(self.head)}

    def new_head(self) -> list[str]:
        """Returns the keys that are initialized if the file lacks them."""
        pooler = [key for key in self.keys if _first(self._unprefixed(key)) == _POOLER]
        return self.head + pooler if self.filled.isdisjoint(pooler) else self.head

    def is_other_head(self, key: str) -> bool:
        """Whether a key that the model lacks belongs to the head that the file was saved with."""
        if _first(self._unprefixed(key)) == _POOLER:
            return _POOLER not in self.in_body
        if _first(key) in {self.prefix, *self.body, *self.in_body}:
            return False
        # A file that holds this model's whole head can only have more of it, as BERT's has for pre-training.
        same_task = bool(self.head) and self.filled.issuperset(self.head)
        return not same_task or _first(key) in map(_first, self.head)

    def _unprefixed(self, key: str) -> str:
        return key.removeprefix(f"{self.prefix}.")


def _first(key: str) -> str:
    return key.partition(".")[0]


def _body_of(model: nn.Module) -> set[str]:
    """Returns the names of the children that make up the body, or none for a model that is all body."""
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    children = dict(model.named_children())
    towers = {name for name, child in children.items() if any(map(is_transformers_model, child.modules()))}
    bare = {name for names in MODEL_MAPPING_NAMES.values() for name in ([names] if isinstance(names, str) else names)}
    if model.base_model_prefix in children:
        return {str(model.base_model_prefix), *towers}
    return set() if any(kind.__name__ in bare for kind in type(model).__mro__) else towers
