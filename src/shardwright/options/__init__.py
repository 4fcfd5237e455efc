"""The options of `prepare`: their values, and where they come from."""

from shardwright.options.schema import NORMALIZE_OPTIONS, Options
from shardwright.options.sources import resolve

__all__ = ["NORMALIZE_OPTIONS", "Options", "resolve"]
