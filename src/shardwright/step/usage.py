"""Which weights got a gradient. Engines reduce zeros for the others, where plain PyTorch has None and no update."""

from shardwright.engines.base import Engine, ParamInfo
from shardwright.errors import ShardwrightError, listing
from shardwright.paths import display_path
from shardwright.step.gradients import state_of


class Usage:
    """One optimizer's weights in one model.

    The ranks compare which got a gradient at the first step. Later each checks by itself that nothing has changed, so a
    steady step exchanges nothing. With `find_unused` they compare at every step.
    """

    def __init__(self, engine: Engine, infos: list[ParamInfo]) -> None:
        self.engine, self.params = engine, infos
        self.indexes = {info.index for info in infos}
        self.expected: dict[tuple[int, ...], set[int]] = {}  # by the model's revision and which weights are frozen

    def drop_unused(self) -> None:
        engine, state = self.engine, state_of(self.engine)
        if engine.capabilities.one_process:
            return
        pattern = (engine.revision, *(info.tensor.requires_grad for info in self.params))
        used = state.used & self.indexes
        if pattern not in self.expected:
            self.refuse_unfrozen()
        if engine.mesh.job.size > 1 and (used or not self.indexes.isdisjoint(state.filled)):
            if engine.options.find_unused or pattern not in self.expected:
                used = self.expected[pattern] = self.compare(used)
            elif used != self.expected[pattern]:
                raise self.varying(used ^ self.expected[pattern], "on some steps but not on others")
        state.drop_unused(self.indexes, used)

    def compare(self, used: set[int]) -> set[int]:
        control, order = self.engine.mesh.control, sorted(self.indexes)
        flags = [int(index in used) for index in order]
        control.barrier("optimizer.step()")
        found = control.all_max([*flags, *(1 - flag for flag in flags)])
        somewhere = {index for index, flag in zip(order, found, strict=False) if flag}
        uneven = somewhere & {index for index, flag in zip(order, found[len(order) :], strict=True) if flag}
        if uneven and not self.engine.options.find_unused:
            raise self.varying(uneven, "on some ranks but not on others")
        return somewhere

    def varying(self, indexes: set[int], how: str) -> ShardwrightError:
        paths = [display_path(self.engine.params[index].path) for index in sorted(indexes)]
        return ShardwrightError(f"{listing(paths)} got a gradient {how}.", "Pass find_unused=True to prepare().")

    def refuse_unfrozen(self) -> None:
        if late := [display_path(w.path) for w in self.params if w.tensor.requires_grad and not w.trains]:
            raise ShardwrightError(
                f"{listing(late)}: frozen at prepare() and unfrozen since, so the gradients are not synchronized.",
                "Leave what will ever train unfrozen for prepare(), and freeze it afterwards until it is needed.",
            )
