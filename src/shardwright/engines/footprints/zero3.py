"""The footprint of ZeRO 3.

Each module that runs has DeepSpeed fetch further ahead, up to `stage3_max_live_parameters`. So by the end of a forward
pass it holds that many elements, or all that are still to be used.
"""

from shardwright.engines.footprints.base import Footprint, Setting
from shardwright.engines.zero_sizes import zero_sizes
from shardwright.planning.tensor_info import TensorInfo
from shardwright.planning.timeline import Event, Span, Timeline


class Zero3(Footprint):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        model = setting.model
        params = [info for info in model.tensors if info.kind == "parameter"]
        sizes = zero_sizes(params, shards_params=True) | dict(setting.options.tuning)
        self.weights = sum(info.nbytes for info in params)
        itemsize = self.weights / max(sum(info.shape.numel() for info in params), 1)
        self.most_live = int(sizes["stage3_max_live_parameters"] * itemsize) + max(
            (t.nbytes for t in params), default=0
        )
        self.bucket = int(sizes["reduce_bucket_size"]) * max((info.dtype.itemsize for info in self.trained), default=0)
        fqns = {id(module): fqn for fqn, module in model.survey.by_fqn.items()}
        self.by_module: dict[str, list[TensorInfo]] = {}
        for info in params:
            for owner, _ in info.owners:
                self.by_module.setdefault(fqns[id(owner)], []).append(info)
        self.last_uses: dict[int, int] = {}  # the bytes that are used no more once a span has begun, by its id
        self.to_use = self.waiting = self.oversized = 0

    def begin_window(self, timeline: Timeline) -> None:
        self.gradients = self.setting.memory.gradients
        last: dict[TensorInfo, int] = {}
        for span in timeline.spans:
            if span.event is Event.LEAVE_BACKWARD:
                last.update(dict.fromkeys(self.by_module.get(span.fqn, ()), id(span)))
            elif span.event is Event.ENTER_BACKWARD:
                last.update(dict.fromkeys(self.by_module.get(span.fqn, ()), 0))
        for info, key in last.items():
            self.last_uses[key] = self.last_uses.get(key, 0) + info.nbytes

    def follow(self, span: Span) -> int:
        if span.event is Event.START:
            self.to_use = self.weights
        self.to_use -= self.last_uses.get(id(span), 0)
        briefly = super().follow(span)
        gathered = 0 if span.event is Event.END else min(self.to_use, self.most_live)
        reducing = self.bucket + self.oversized if self.arrived and span.event is not Event.END else 0
        self.buffers = gathered + reducing
        return briefly

    def on_gradient(self, info: TensorInfo) -> int:
        briefly = self._reduce() if self.waiting + info.nbytes > self.bucket else 0
        self.waiting += info.nbytes
        self.oversized = info.nbytes if info.nbytes > self.bucket else 0
        return briefly + info.nbytes - self.oversized

    def _reduce(self) -> int:
        """It sends a flat copy of the gradients."""
        briefly = self.oversized + self.waiting
        self.waiting = self.oversized = 0
        return briefly

    def end_backward(self) -> int:
        return self.bucket + self._reduce()

    def stepped(self) -> dict[TensorInfo, int]:
        return {info: info.nbytes // self.shards for info in self.trained}
