"""bitsandbytes' 4-bit weights under FSDP, which shards each one's bytes, scales included, as a frozen uint8 vector.

While a group is gathered, its modules hold `Params4bit`s that are views of the gathered bytes. bitsandbytes keeps the
weight and its scales from the forward pass to the backward, outside autograd's saved tensors. As views they keep no
memory: FSDP frees their storage after the forward, and fills the same storage again before the backward.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardwright._compat.dtensor import dtensor_like
from shardwright._compat.modules import parameter_table
from shardwright.engines.base import Engine, ParamInfo, param_info_of, register_alias
from shardwright.engines.fsdp.groups import Group, Member
from shardwright.engines.fsdp.reads import wrap_reader
from shardwright.errors import ShardwrightError
from shardwright.nested import local_tensor, tensors_in
from shardwright.paths import display_path
from shardwright.planning.four_bit import Codebook, Packing, is_four_bit
from shardwright.transforms.override import Override

_USE_UNSHARDED = "Do that inside `with sw.unsharded(model):`, where it is an ordinary Params4bit, or before prepare()."
_VALUE_ATTRIBUTES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})
_METADATA_METHODS = frozenset(
    "__dir__ __hash__ __len__ data_ptr dim element_size get_device is_complex is_contiguous is_floating_point "
    "is_inference ndimension nelement numel requires_grad_ size storage_offset stride untyped_storage".split()
)


def serve_four_bit_weights(engine: Engine, groups: list[Group]) -> None:
    """Has the model see `Params4bit`s where FSDP gathers bytes, and keeps the loop from computing with the shards."""

    @functools.cache
    def place(codebook: Codebook) -> torch.Tensor:
        return torch.tensor(codebook, dtype=torch.float32, device=engine.mesh.device)

    for group in groups:
        for member in group.members:
            if (packing := member.info.packing) is not None:
                place(packing.codebook)  # now, so that no step waits for a transfer
                place(packing.nested_codebook)
                _FourBitWeight(group, member, place)


def refuse_edit(info: ParamInfo) -> NoReturn:
    raise ShardwrightError(
        f"{display_path(info.path)} is a sharded 4-bit weight, and the model changed it while it ran.", _USE_UNSHARDED
    )


class _FourBitWeight:
    """Stands between one sharded 4-bit weight and its modules."""

    def __init__(self, group: Group, member: Member, place: Callable[[Codebook], torch.Tensor]) -> None:
        self.group, self.info, self.place = group, member.info, place
        self.sharded = _as_sharded_weight(member.managed.sharded, self.info.path, self.packing)
        self.gathered: Any = None  # made at the first all-gather
        self.gathered_bytes: torch.Tensor | None = None  # set while the group is gathered
        member.managed.wrap_registration(self._register)
        wrap_reader(self.info, self._read)
        for owner, _ in self.info.owners:
            _IgnoresOwnView(owner, "register_parameter")
            if "quant_state" in vars(owner):
                vars(owner)["quant_state"] = None  # the layer's spare reference would keep all scales in memory
            if "support_avx512bf16_for_cpu" in vars(owner):
                vars(owner)["support_avx512bf16_for_cpu"] = False  # or evaluation would repack the weight for good

    @property
    def packing(self) -> Packing:
        """The record's, whose dense dtype a merge inside `unsharded` may change."""
        assert self.info.packing is not None
        return self.info.packing

    def _register(self, register: Callable[[], None]) -> None:
        """Surrounds FSDP's putting the shard or the gathered bytes into the modules."""
        was_replaced = self._was_replaced()
        register()
        owner, name = self.info.owners[0]
        registered = parameter_table(owner).get(name)
        self.gathered_bytes = None if registered is self.sharded else registered
        if self.gathered_bytes is not None:
            if self.gathered is None:
                self.gathered = self.group.views[self.info] = self._view(self.gathered_bytes)
                self.group.engine.contents.stand_ins[id(self.gathered)] = id(self.sharded)
            self.gathered.quant_state.dtype = self.packing.dtype
            for owner, name in self.info.owners:
                parameter_table(owner)[name] = self.gathered
        if was_replaced:
            refuse_edit(self.info)

    def _was_replaced(self) -> bool:
        if self.gathered_bytes is None:
            return False
        if self.gathered.data_ptr() != self.gathered_bytes.data_ptr():
            self.gathered = None
            return True
        held = (parameter_table(owner).get(name) for owner, name in self.info.owners)
        return any(each is not self.gathered and each is not self.sharded for each in held)

    def _read(self, value: torch.Tensor) -> torch.Tensor:
        """Code outside the weight's block is given gathered bytes by the engine, which become a weight here."""
        if value is self.sharded or is_four_bit(value):
            return value
        return self.gathered if value is self.gathered_bytes else self._view(value)

    def _view(self, data: torch.Tensor) -> Any:
        view = self.packing.build(self.packing.split(data.detach()), self.place, _gathered_class())
        register_alias(view, self.info)
        return view


class _IgnoresOwnView(Override):
    """On the CPU, peft's DoRA assigns the weight that it has read to its layer again. The layer keeps what it has."""

    def __call__(self, name: str, param: Any) -> None:
        is_view = isinstance(param, _gathered_class())
        info = param_info_of(param) if is_view else None
        if info is None or (self.module, name) not in info.owners:
            self.__wrapped__(name, param)


@functools.cache
def _gathered_class() -> type:
    import bitsandbytes

    class Params4bit(bitsandbytes.nn.Params4bit):  # peft tells the format by the name of the class
        """A weight that views gathered bytes."""

        @property
        def data(self) -> torch.Tensor:
            """Shares the version of the gathered bytes, by which the engine sees an edit."""
            return self.detach()

        @data.setter
        def data(self, value: torch.Tensor) -> None:
            torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]

        def to(self, *args: Any, **kwargs: Any) -> Any:
            """bitsandbytes moves the `quant_state` in place, which would end its views, so a copy is moved."""
            trial = self.data[:0]
            if trial.to(*args, **kwargs) is trial:
                return self
            packing = Packing.of(self)
            return packing.from_bytes(packing.to_bytes(self)).to(*args, **kwargs)

    return Params4bit


class _NoQuantState(ShardwrightError, AttributeError):
    """An AttributeError too, since libraries ask with `getattr` and a default whether a weight has a `quant_state`."""


class Params4bit(DTensor):
    """The sharded bytes of a 4-bit weight, as the loop sees them. They mean nothing as numbers, so operators refuse.

    peft tells the format by the name of the class. Under another name it would take the bytes for a dense weight.
    """

    __slots__ = ()
    path: str
    packing: Packing

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        attribute = func.__self__.__name__ if name in ("__get__", "__set__") else None
        if name in _METADATA_METHODS or (attribute and attribute not in _VALUE_ATTRIBUTES):
            return nn.Parameter.__torch_function__(func, types, args, kwargs)
        weight = next(tensor for tensor in tensors_in((args, kwargs)) if isinstance(tensor, cls))
        if name == "detach" or (name, attribute) == ("__get__", "data"):  # which `state_dict()` calls
            return _as_sharded_weight(dtensor_like(weight, local_tensor(weight)), weight.path, weight.packing)
        if name == "copy_" and all(isinstance(each, cls) and each.packing == weight.packing for each in args[:2]):
            local_tensor(args[0]).copy_(local_tensor(args[1]))  # which loading such a state dict calls
            return args[0]
        weight.refuse(f".{attribute}" if attribute else f"{name}()")

    def refuse(self, use: str, kind: type[ShardwrightError] = ShardwrightError) -> NoReturn:
        raise kind(
            f"{display_path(self.path)} is a sharded 4-bit weight, of which {use} would see this rank's bytes.",
            _USE_UNSHARDED,
        )

    @property
    def quant_state(self) -> NoReturn:
        self.refuse(".quant_state", _NoQuantState)

    def full_tensor(self, **_: Any) -> NoReturn:
        self.refuse("full_tensor()")

    def redistribute(self, *_: Any, **_settings: Any) -> NoReturn:
        self.refuse("redistribute()")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Params4bit(sharded, {self.packing})"

    def __format__(self, spec: str) -> str:
        return format(repr(self), spec)


def _as_sharded_weight(shard: torch.Tensor, path: str, packing: Packing) -> torch.Tensor:
    shard.__class__ = Params4bit
    vars(shard).update(path=path, packing=packing, bnb_quantized=True, compress_statistics=packing.is_nested)
    vars(shard).update(blocksize=packing.blocksize, quant_type=packing.quant_type, quant_storage=packing.storage)
    return shard
