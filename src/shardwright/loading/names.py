"""The keys that a model's tensors had before peft wrapped it, which are those of its weights file."""

import re
from functools import cached_property

from shardwright.paths import join
from shardwright.planning.survey import Survey
from shardwright.planning.tensor_info import TensorInfo

_WRAPPED = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)(?=\.)")
_COPY = re.compile(r"\.modules_to_save\.[^.]+\.")


class Names:
    """A tensor's *keys* are its FQNs without what peft has put into them."""

    def __init__(self, survey: Survey) -> None:
        self.survey = survey

    @cached_property
    def keys(self) -> dict[TensorInfo, list[str]]:
        return {info: [self.plain(fqn) for fqn in info.fqns] for info in self.survey.tensors}

    @cached_property
    def originals(self) -> dict[TensorInfo, TensorInfo]:
        """For each tensor that `modules_to_save` copied, the one that it is a copy of."""
        by_fqn = {fqn: info for info in self.survey.tensors for fqn in info.fqns}
        pairs = ((info, by_fqn.get(_COPY.sub(".original_module.", info.fqn), info)) for info in self.survey.tensors)
        return {copy: original for copy, original in pairs if original is not copy and original.shape == copy.shape}

    def plain(self, fqn: str) -> str:
        for inner, outer in self._peft_models.items():
            if fqn == inner or fqn.startswith(f"{inner}."):
                fqn = join(outer, fqn[len(inner) + 1 :])
        return _WRAPPED.sub("", fqn)

    @cached_property
    def _peft_models(self) -> dict[str, str]:
        """The FQN of each `PeftModel`, by that of the model that it wraps. Inner ones come first."""
        modules, found = self.survey.by_fqn, {}
        for outer, module in reversed(modules.items()):
            if callable(getattr(type(module), "get_base_model", None)):
                base = module.get_base_model()  # type: ignore[operator]
                if inner := next((fqn for fqn, below in module.named_modules() if below is base), ""):
                    found[join(outer, inner)] = outer
        return found
