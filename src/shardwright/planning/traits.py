"""What an engine can do, as data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Traits:
    engine: str
    stage: int | None = None
    # How weights are split among ranks: not at all, by "rows", or as "flat" runs of elements.
    weights: str | None = None
    shards_gradients: bool = False
    # What a rank's optimizer is given: "all" tensors, some "whole" ones, "rows" as DTensors, or "flat" runs.
    operands: str = "all"
    honours: frozenset[str] = frozenset()  # which of the options that only some engines have
    one_process: bool = False
    sparse: bool = False  # gradients may be sparse
    package: str | None = None  # the extra that it needs

    @property
    def label(self) -> str:
        return self.engine if self.stage is None else f"{self.engine} stage {self.stage}"

    @property
    def spelled(self) -> str:
        return f"engine={self.engine!r}" + ("" if self.stage is None else f" with zero_stage={self.stage}")
