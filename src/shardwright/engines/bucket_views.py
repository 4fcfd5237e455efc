"""DDP keeps gradients as views of its buckets, which saves their memory. This keeps a script from noticing.

- `.grad` is an alias of the reducer's view, so that assigning to its `.data` cannot lead the reducer astray.
- If the script keeps a gradient past `zero_grad()`, it keeps that memory, and the bucket gets new.
"""

import sys

import torch

from shardwright._compat.ddp import bucket_of, users_of
from shardwright.engines.base import ParamInfo


class BucketViews:
    """The gradients of one bucket."""

    def __init__(self, infos: list[ParamInfo]) -> None:
        self.infos = infos
        self.views: list[torch.Tensor] = []  # the reducer's own, known from its first reduction
        self.own_users = sys.maxsize  # of the bucket's memory, beside each `.grad`

    def after_reduction(self) -> None:
        gradients = [info.tensor.grad for info in self.infos]
        if not self.views:
            self.views = [gradient for gradient in gradients if gradient is not None]
        for info, gradient, view in zip(self.infos, gradients, self.views, strict=True):
            if gradient is view:
                info.tensor.grad = view.detach()
        del gradients
        self.own_users = min(self.own_users, users_of(self.views[0]) - len(self.views))

    def before_reduction(self) -> None:
        if not self.views:
            return
        storage = self.views[0].untyped_storage()
        gradients = (info.tensor.grad for info in self.infos)
        held = sum(each is not None and not each.is_sparse and each.untyped_storage() is storage for each in gradients)
        del storage
        # While all accumulate, an alias that the script holds must follow them, as in one process.
        if held < len(self.views) and users_of(self.views[0]) > self.own_users + held:
            self._move()

    def _move(self) -> None:
        bucket = bucket_of(self.views[0])
        fresh = torch.empty_like(bucket)
        for view in self.views:
            view.data = fresh.as_strided(view.shape, view.stride(), view.storage_offset())
        bucket.data = fresh
