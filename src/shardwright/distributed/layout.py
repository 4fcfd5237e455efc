"""The job's *layout*: how many neighbouring ranks share a batch. Those ranks are a *batch group*.

Loaders, `gather`, `seed` and `world().data_rank` are tied to no model, so they follow the layout. `prepare` sets it,
and until then it is what the launcher or the config file asks for.
"""

import os
from dataclasses import dataclass

# Only these variables can ask for a layout.
_VARIABLES = (
    "SHARDWRIGHT_CONTEXT_PARALLEL",
    "SHARDWRIGHT_TENSOR_PARALLEL",
    "SHARDWRIGHT_CONFIG",
    "ACCELERATE_USE_PARALLELISM_CONFIG",
)


@dataclass(frozen=True, kw_only=True)
class Layout:
    context: int = 1
    tensor: int = 1

    @property
    def group_size(self) -> int:
        return self.context * self.tensor

    @property
    def names(self) -> str:
        """The options that ask for it."""
        return " and ".join(self._asked())

    def _asked(self) -> dict[str, int]:
        sizes = {"context_parallel": self.context, "tensor_parallel": self.tensor}
        return {name: size for name, size in sizes.items() if size > 1}

    def __str__(self) -> str:
        asked = ", ".join(f"{name}={size}" for name, size in self._asked().items())
        return asked or "neither context_parallel nor tensor_parallel"


_prepared: Layout | None = None
_configured: dict[tuple[str | None, ...], Layout] = {}  # by the values of the variables


def job_layout(ranks: int) -> Layout:
    """Returns the layout of a job of that many ranks. One that does not divide them is left for `prepare` to refuse."""
    layout = _prepared or _configured_layout()
    return Layout() if ranks % layout.group_size else layout


def set_layout(layout: Layout | None) -> None:
    """Sets the layout. With None it is again what the launcher or the config file asks for."""
    global _prepared
    _prepared = layout


def _configured_layout() -> Layout:
    values = tuple(map(os.environ.get, _VARIABLES))
    if not any(values):
        return Layout()
    if values not in _configured:
        # The one import that points down the layers: a script asks `world()` before it has touched any option.
        from shardwright.options.layout import configured_sizes

        context, tensor = configured_sizes()
        _configured[values] = Layout(context=context, tensor=tensor)
    return _configured[values]
