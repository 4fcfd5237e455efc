"""`context_parallel=N`.

The model embeds the whole sequence, and builds its own masks and positions. Each block runs on this rank's run of the
tokens (`blocks.py`). Inside attention, the ranks trade tokens for heads (`attention.py`, `heads.py`), so the model's
own attention function gets the whole mask. A block's output stays split until it is needed whole (`split_tensor.py`).
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from shardwright.paths import ancestors
from shardwright.planning.blocks import is_callable
from shardwright.planning.plan import ModelPlan
from shardwright.transforms.chunked_loss.sites import CHUNKING
from shardwright.transforms.context_parallel.blocks import Holder, Splitting, split_block
from shardwright.transforms.context_parallel.collectives import Ranks
from shardwright.transforms.context_parallel.split_tensor import joined

__all__ = ["Ranks", "joined", "split_sequence", "whole_sequence"]


def split_sequence(model: ModelPlan, ranks: Ranks) -> None:
    """Splits the blocks that the plan has a layout for, and the rows of a chunked loss."""
    modules, splitting = model.survey.by_fqn, Splitting(ranks)
    for fqn, layout in model.layouts.items():
        split_block(modules[fqn], layout, splitting)
    for fqn in dict.fromkeys(_holder_of(fqn, modules) for fqn in model.layouts):
        Holder(modules[fqn], splitting)
    for module in modules.values():
        if CHUNKING in vars(module):
            vars(module)[CHUNKING].splitting = splitting


def _holder_of(block: str, modules: dict[str, nn.Module]) -> str:
    """Returns the innermost module above a block that is more than a container."""
    above = sorted(set(ancestors(block)) - {block}, key=len, reverse=True)
    return next((fqn for fqn in above if is_callable(modules[fqn]) and type(modules[fqn]) is not nn.Sequential), "")


@contextmanager
def whole_sequence(model: nn.Module) -> Iterator[None]:
    """Inside the block, each rank runs all tokens."""
    with ExitStack() as stack:
        for module in model.modules():
            forward = vars(module).get("forward")
            while forward is not None:
                if isinstance(forward, Holder):
                    stack.enter_context(forward.splitting.paused())
                forward = getattr(forward, "earlier", None)
        yield
