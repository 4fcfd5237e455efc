"""The record of how logits are computed: a graph that gives any rows of its result from the same rows of its inputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch


@dataclass(frozen=True, eq=False)
class Leaf:
    tensor: torch.Tensor
    has_rows: bool  # Its leading dimensions are then those of the logits. If not, each chunk uses all of it.


@dataclass(frozen=True, eq=False, kw_only=True)
class Operation:
    """A function of matrices, which is replayed under the modes that it was recorded in."""

    function: Callable[..., torch.Tensor]
    args: tuple[Any, ...]  # nodes and constants
    kwargs: Mapping[str, Any]
    device_type: str
    autocast: torch.dtype | None
    has_grad: bool
    in_fp16: bool = False  # where small gradients vanish unless the loss is scaled

    def run(self, value_of: Callable[["Node"], torch.Tensor]) -> torch.Tensor:
        call = self.with_inputs(value_of)
        autocast = torch.autocast(self.device_type, self.autocast, self.autocast is not None, cache_enabled=False)
        with autocast, torch.set_grad_enabled(self.has_grad and torch.is_grad_enabled()):
            return self.function(*call.args, **call.kwargs)

    def with_inputs(self, change: Callable[["Node"], Any]) -> "Operation":
        def changed(value: Any) -> Any:
            return change(value) if isinstance(value, (Leaf, Operation)) else value

        kwargs = {name: changed(value) for name, value in self.kwargs.items()}
        return replace(self, args=tuple(map(changed, self.args)), kwargs=kwargs)


Node = Leaf | Operation


def operation(function: Callable[..., Any], device: torch.device, /, *args: Any, **kwargs: Any) -> Operation:
    """Records a call under the present modes."""
    autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
    return Operation(
        function=function,
        args=args,
        kwargs=kwargs,
        device_type=device.type,
        autocast=autocast,
        has_grad=torch.is_grad_enabled(),
        in_fp16=autocast == torch.float16,
    )


def nodes_of(node: Node) -> list[Node]:
    """Returns each node of the graph once, after its inputs."""
    if isinstance(node, Leaf):
        return [node]
    return list(dict.fromkeys([*(each for value in _inputs(node) for each in nodes_of(value)), node]))


def leaves_of(node: Node) -> list[Leaf]:
    return [each for each in nodes_of(node) if isinstance(each, Leaf)]


def with_tensors(node: Node, tensors: Mapping[Leaf, torch.Tensor]) -> Node:
    """Returns a copy of the graph in which these leaves have other tensors."""
    copies: dict[Node, Node] = {}
    for each in nodes_of(node):
        if isinstance(each, Leaf):
            copies[each] = Leaf(tensors[each], each.has_rows) if each in tensors else each
        else:
            copies[each] = each.with_inputs(copies.__getitem__)
    return copies[node]


def evaluate(node: Node, tensors: Mapping[Leaf, torch.Tensor]) -> torch.Tensor:
    """Computes the graph's result from these values of its leaves. Each value is dropped after its last use."""
    order = nodes_of(node)
    last_users = {used: each for each in order if isinstance(each, Operation) for used in _inputs(each)}
    values: dict[Node, torch.Tensor] = {}
    for each in order:
        values[each] = tensors[each] if isinstance(each, Leaf) else each.run(values.__getitem__)
        for used in [used for used in values if last_users.get(used) is each]:
            del values[used]
    return values[node]


def _inputs(node: Operation) -> list[Node]:
    return [value for value in (*node.args, *node.kwargs.values()) if isinstance(value, (Leaf, Operation))]
