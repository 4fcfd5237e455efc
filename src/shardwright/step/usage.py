"""Which weights got a gradient. Engines reduce zeros for the others, where plain PyTorch has None and no update."""

from shardwright.engines.base import Engine
from shardwright.engines.weights import Weight
from shardwright.errors import ShardwrightError, listing
from shardwright.paths import shown
from shardwright.step.gradients import state_of


class Usage:
    """One optimizer's weights in one model.

    The ranks compare notes at the first step. Later each checks by itself that nothing has changed, so a
    steady step exchanges nothing. With `find_unused` they compare at every step.
    """

    def __init__(self, engine: Engine, weights: list[Weight]) -> None:
        self.engine, self.weights = engine, weights
        self.indexes = {weight.index for weight in weights}
        self.expected: dict[tuple[int, ...], set[int]] = {}  # by the model's revision and which weights are frozen

    def drop_unused(self) -> None:
        engine, state = self.engine, state_of(self.engine)
        if engine.traits.one_process:
            return
        pattern = (engine.revision, *(weight.param.requires_grad for weight in self.weights))
        used = state.used & self.indexes
        if pattern not in self.expected:
            self.refuse_unfrozen()
        if engine.here.size > 1 and (used or not self.indexes.isdisjoint(state.filled)):
            if engine.options.find_unused or pattern not in self.expected:
                used = self.expected[pattern] = self.compare(used)
            elif used != self.expected[pattern]:
                raise self.varying(used ^ self.expected[pattern], "on some steps but not on others")
        state.drop_unused(self.indexes, used)

    def compare(self, used: set[int]) -> set[int]:
        peers, order = self.engine.here.peers, sorted(self.indexes)
        flags = [int(index in used) for index in order]
        peers.meet("optimizer.step()")
        found = peers.greatest([*flags, *(1 - flag for flag in flags)])
        somewhere = {index for index, flag in zip(order, found, strict=False) if flag}
        uneven = somewhere & {index for index, flag in zip(order, found[len(order) :], strict=True) if flag}
        if uneven and not self.engine.options.find_unused:
            raise self.varying(uneven, "on some ranks but not on others")
        return somewhere

    def varying(self, indexes: set[int], how: str) -> ShardwrightError:
        paths = [shown(self.engine.weights[index].path) for index in sorted(indexes)]
        return ShardwrightError(f"{listing(paths)} got a gradient {how}.", "Pass find_unused=True to prepare().")

    def refuse_unfrozen(self) -> None:
        if late := [shown(w.path) for w in self.weights if w.param.requires_grad and not w.trains]:
            raise ShardwrightError(
                f"{listing(late)}: frozen at prepare() and unfrozen since, so the gradients are not synchronized.",
                "Leave what will ever train unfrozen for prepare(), and freeze it afterwards until it is needed.",
            )
