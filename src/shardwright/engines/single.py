"""One process: the model as it is."""

from shardwright.engines.base import Engine


class Single(Engine):
    """The protocol's defaults. Its gradients are watched only if a feature needs that, so a step costs nothing."""
