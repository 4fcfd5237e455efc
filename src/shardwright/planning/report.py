"""A plan in words, and as JSON."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from shardwright._compat.pretrained import KERNEL_TABLE
from shardwright.errors import listing
from shardwright.log import dtype_text, size_text
from shardwright.paths import ancestors, display_path, fqn_of
from shardwright.planning.memory import gathered_bytes
from shardwright.planning.plan import Forecast, Memory, ModelPlan, Plan
from shardwright.planning.tensor_info import TensorInfo

_PRECISIONS = {"bf16": "bf16 mixed", "fp16": "fp16 mixed", "auto": "the model's dtypes"}
_KEPT = {"step": "stay gathered until the step", "backward": "stay gathered until their backward"}
_MOST_LINES = 8
_FIRST_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


class Explanation(Plan):
    """What `explain` returns. `str()` gives the report, and `to_dict()` the same as JSON."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(**vars(plan))

    def __repr__(self) -> str:
        return report(self)

    def to_dict(self) -> dict[str, Any]:
        """Returns the plan as plain data. docs/normalization.md lists the keys."""
        return as_dict(self)


def summary(plan: Plan, instead_of_engine: str = "") -> str:
    """What `prepare` logs: one line, and what it changed."""
    blocks = sum(len(model.blocks) for model in plan.models) if plan.capabilities.shards_params else 0
    precision = _PRECISIONS.get(plan.options.precision, plan.options.precision)
    kind = "GPU" if plan.forecast and plan.forecast.like_a_gpu else plan.device.type
    head = f"{plan.capabilities.label} on {plan.ranks} × {kind}, {precision}, "
    if blocks:
        head += f"{blocks} blocks, "
    head += f"about {size_text(plan.memory.total)} of state a rank"
    head += f", and a peak of {size_text(plan.memory.peak)}" if plan.forecast else ""
    head = f"{instead_of_engine} on {plan.device}, {precision}" if instead_of_engine else head
    lines = [f"  {'engine':<12}{plan.reason}"] if plan.options.engine == "auto" and plan.ranks > 1 else []
    if not instead_of_engine:
        lines += [f"  {subject:<12}{text}" for subject, text in _parallelism(plan)]
    lines += [f"  {subject:<12}{text}" for subject, text in _choices(plan)]
    for verb, changes in _changes(plan).items():
        lines += [f"  {verb:<12}{change['path']}  {change['what']}" for change in changes[:_MOST_LINES]]
        if len(changes) > _MOST_LINES:
            lines.append(f"  {verb:<12}and {len(changes) - _MOST_LINES} more")
    return "\n".join([head, *lines])


def _parallelism(plan: Plan) -> Iterator[tuple[str, str]]:
    """Yields the mesh, and what context and tensor parallelism split."""
    mesh = plan.mesh
    if mesh.batch.size == 1:
        return
    sizes = " × ".join(f"{name} {size}" for name, size in _mesh(plan).items() if name != "shard")
    yield "mesh", f"{sizes}; FSDP shards over {mesh.shard.size}"
    if mesh.context.size > 1:
        yield "context", f"each sequence is split over {mesh.context.size} ranks"
    for model in plan.models:
        for style, layers in by_pattern(model.styles).items():
            yield "split", f"{listing(layers)}  {style.replace('_', ', ')}"
        for reason, layers in by_pattern(model.unsplit).items():
            yield "replicated", f"{listing(layers)}  {reason}"


def by_pattern(by_fqn: dict[str, str]) -> dict[str, list[str]]:
    """Returns the paths that have each value. A `*` stands for the numbers of layers that all have the same."""
    alike: dict[str, list[str]] = {}
    for fqn in by_fqn:
        alike.setdefault(_FIRST_NUMBER.sub("*", fqn, count=1), []).append(fqn)
    paths: dict[str, list[str]] = {}
    for pattern, fqns in alike.items():
        is_uniform = len(fqns) > 1 and len({by_fqn[fqn] for fqn in fqns}) == 1
        for fqn in fqns[:1] if is_uniform else fqns:
            paths.setdefault(by_fqn[fqn], []).append(display_path(pattern if is_uniform else fqn))
    return paths


def _mesh(plan: Plan) -> dict[str, int]:
    return {name: getattr(plan.mesh, name).size for name in ("data", "context", "tensor", "shard")}


def _choices(plan: Plan) -> Iterator[tuple[str, str]]:
    """Yields what was chosen by the example, and what is only an estimate."""
    if not plan.forecast:
        return
    (model,) = plan.models
    count = len(model.blocks)
    if plan.options.activation_checkpointing == "auto":
        yield "recomputed", f"{len(model.recomputed)} of {count} blocks"
    if plan.options.reshard == "auto" and plan.capabilities.gathers_by_block:
        counts = Counter(model.reshard[fqn] for fqn in model.blocks)
        kept = [f"{counts[until]} of {count} blocks {_KEPT[until]}" for until in _KEPT if counts[until]]
        kept += [f"the weights outside blocks {_KEPT['step']}"] if model.reshard[""] == "step" else []
        yield "reshard", "; ".join(kept) or "no block stays gathered"
    for estimate in plan.forecast.estimates:
        yield "estimate", estimate


def peak_parts(memory: Memory) -> str:
    """Says when the peak comes, and what it is made of."""
    peak = memory.at_peak
    assert peak is not None
    parts = {
        "weights": memory.weights,
        "optimizer state": memory.optimizer,
        "gradients": peak.gradients,
        "activations": peak.activations,
        "gathered weights and buffers": peak.buffers,
        "the optimizer's temporaries": peak.step,
    }
    return f"{peak.when}: {', '.join(f'{name} {size_text(size)}' for name, size in parts.items() if size)}"


def _forecast_lines(plan: Plan, forecast: Forecast) -> Iterator[tuple[str, str]]:
    yield "peak", f"{size_text(plan.memory.peak)}, in {peak_parts(plan.memory)}"
    if forecast.outputs > plan.memory.peak // 100:
        yield "outputs", f"up to {size_text(forecast.outputs)} more if the loop keeps more of them than the loss"
    if forecast.advice:
        yield "warning", lack_of_room(plan, forecast)
    elif plan.capacity is not None:
        left = size_text(plan.capacity - forecast.taken - plan.memory.peak)
        yield "fits", f"in {_device(plan, forecast)}, with {left} left"


def capacity_text(capacity: int, taken: int) -> str:
    return size_text(capacity) + (f", of which {size_text(taken)} are in use" if taken > capacity // 100 else "")


def _device(plan: Plan, forecast: Forecast) -> str:
    return f"the device's {capacity_text(plan.capacity or 0, forecast.taken)}"


def lack_of_room(plan: Plan, forecast: Forecast) -> str:
    peak = f"a peak of {size_text(plan.memory.peak)}"
    if not plan.fits:
        return f"{peak} does not fit in {_device(plan, forecast)}. {forecast.advice}"
    outputs = (
        f", and a loop that keeps the outputs needs {size_text(forecast.outputs)} more" if forecast.outputs else ""
    )
    return f"{peak} leaves little room in {_device(plan, forecast)}{outputs}. {forecast.advice}"


def report(plan: Plan) -> str:
    memory, lines = plan.memory, [summary(plan)]
    if plan.options.engine != "auto" or plan.ranks == 1:
        lines.append(f"  {'engine':<12}{plan.reason}")
    for model in plan.models:
        kinds = [type(model.survey.by_fqn[fqn]).__name__ for fqn in model.blocks]
        lines += [f"  {'blocks':<12}{kinds.count(kind)} × {kind}" for kind in dict.fromkeys(kinds)]
        lines += [f"  {'warning':<12}{warning}" for warning in model.warnings]
    if plan.mesh.batch.size > 1:
        lines.append(f"  {'proof':<12}prepare() runs each kind of block whole and split, and refuses one that differs")
    if (four_bit := _four_bit(plan))["parameters"]:
        kinds = list(dict.fromkeys(info.four_bit.kind for info in _params(plan) if info.four_bit))
        trained = sum(_count(info) for info in _params(plan) if info.trains)
        lines.append(
            f"  {'4-bit':<12}{four_bit['parameters']:,} parameters in {size_text(four_bit['bytes'])} with their "
            f"scales ({', '.join(kinds)}); {trained:,} others train"
        )
    lines.append(
        f"  {'memory':<12}weights {size_text(memory.weights)}, gradients {size_text(memory.gradients)}, "
        f"optimizer state {size_text(memory.optimizer)} ({', '.join(_optimizers(plan)) or 'nothing trains'}); "
        + (f"activations {size_text(memory.activations)}" if plan.forecast else "activations are not included")
    )
    if memory.step:
        lines.append(f"  {'step':<12}{size_text(memory.step)} more while the optimizer steps whole tensors")
    if memory.host:
        lines.append(f"  {'offloaded':<12}{size_text(memory.host)} on the host")
    if plan.forecast:
        return "\n".join(
            [*lines, *(f"  {subject:<12}{text}" for subject, text in _forecast_lines(plan, plan.forecast))]
        )
    gathered = gathered_bytes(plan)
    if gathered:
        lines.append(f"  {'gathered':<12}at least {size_text(gathered)} more while the model runs")
    capacity = plan.capacity or 0
    if not plan.fits:
        lines.append(f"  {'warning':<12}this does not fit in the device's {size_text(capacity)}")
    elif capacity and memory.total + gathered > capacity:
        lines.append(
            f"  {'warning':<12}with the gathered weights a rank needs {size_text(memory.total + gathered)}, more than "
            f"the device's {size_text(capacity)}. Name large embeddings and heads in blocks= too, or use offload='all'"
        )
    elif capacity and four_bit["parameters"]:
        room = size_text(capacity - memory.total - gathered)
        lines.append(f"  {'fits':<12}in the device's {size_text(capacity)}, which leaves {room} for activations")
    return "\n".join(lines)


def as_dict(plan: Plan) -> dict[str, Any]:
    params = _params(plan)
    return {
        "engine": plan.capabilities.engine,
        "zero_stage": plan.capabilities.stage,
        "reason": plan.reason,
        "precision": plan.options.precision,
        "world_size": plan.ranks,
        "device": plan.device.type,
        "device_memory": plan.capacity,
        "parameters": sum(map(_count, params)),
        "trained_parameters": sum(_count(info) for info in params if info.trains),
        "four_bit": _four_bit(plan),
        "optimizers": _optimizers(plan),
        "blocks": [fqn for model in plan.models for fqn in model.blocks],
        "recomputed": [fqn for model in plan.models for fqn in model.recomputed],
        "reshard": dict(plan.models[0].reshard) if plan.models and plan.capabilities.gathers_by_block else {},
        **_changes(plan),
        "memory": _memory(plan.memory),
        "gathered": gathered_bytes(plan),
        "fits": plan.fits,
        "forecast": plan.forecast and {**asdict(plan.forecast), "estimates": list(plan.forecast.estimates)},
        "engines": {k: {"refused": v} if isinstance(v, str) else _memory(v) for k, v in plan.alternatives.items()},
        "warnings": [warning for model in plan.models for warning in model.warnings],
        "mesh": _mesh(plan),
        "context_parallel": plan.mesh.context.size,
        "tensor_parallel": plan.mesh.tensor.size,
        "split": {fqn: style for model in plan.models for fqn, style in model.styles.items()},
        "replicated": {fqn: reason for model in plan.models for fqn, reason in model.unsplit.items()},
    }


def _params(plan: Plan) -> list[TensorInfo]:
    return [info for model in plan.models for info in model.tensors if info.kind == "parameter"]


def _count(info: TensorInfo) -> int:
    """Returns the number of parameters that the tensor stands for, however they are packed."""
    return (info.four_bit or info).shape.numel()


def _four_bit(plan: Plan) -> dict[str, int]:
    packings = [info.four_bit for info in _params(plan) if info.four_bit]
    return {"parameters": sum(each.shape.numel() for each in packings), "bytes": sum(each.nbytes for each in packings)}


def _memory(memory: Memory) -> dict[str, Any]:
    return {**asdict(memory), "total": memory.total}


def _optimizers(plan: Plan) -> list[str]:
    return list(dict.fromkeys(t.requirements.name for model in plan.models for t in model.tensors if t.requirements))


def _changes(plan: Plan) -> dict[str, list[dict[str, str]]]:
    changes: dict[str, list[dict[str, str]]] = {"registered": [], "cast": [], "moved": []}
    for model in plan.models:
        training = {fqn for t in model.tensors if t.trains and t.hidden for fqn in ancestors(t.fqn)}
        parts = {
            path: type(module).__name__ for path, module in model.survey.hidden.items() if KERNEL_TABLE not in path
        }
        parts |= {f.path: "Parameter" for f in model.survey.tensors if f.kind == "parameter" and not f.owners}
        for path, kind in parts.items():
            state = "trains" if fqn_of(path) in training else "frozen"
            changes["registered"].append({"path": display_path(path), "what": f"{kind}, {state}"})
        casts = {t.fqn: _arrow(t.tensor.dtype, t.dtype) for t in model.tensors if t.dtype.is_floating_point}
        moves = {t.fqn: _arrow(t.tensor.device, t.device) for t in model.tensors}
        buffers = {t.fqn for t in model.tensors if t.kind != "parameter"}
        changes["cast"] += _grouped(model, {fqn: what for fqn, what in casts.items() if what or fqn not in buffers})
        changes["moved"] += (
            [] if model.keeps_device_map or (plan.forecast and plan.forecast.like_a_gpu) else _grouped(model, moves)
        )
    return changes


def _arrow(old: object, new: object) -> str:
    return "" if old == new else f"{dtype_text(old)} → {dtype_text(new)}"


def _grouped(model: ModelPlan, by_fqn: dict[str, str]) -> list[dict[str, str]]:
    """Each change once, at the highest module all of whose tensors share it."""
    if not any(by_fqn.values()):
        return []
    below: dict[str, set[str]] = {}
    for fqn, what in by_fqn.items():
        for above in ancestors(fqn):
            below.setdefault(above, set()).add(what)
    paths = {fqn_of(path): path for path in (*model.survey.modules, *(f.path for f in model.survey.tensors))}
    tops = {
        next(k for k in ancestors(fqn)[::-1] if len(below[k]) == 1 and k in paths): what
        for fqn, what in by_fqn.items()
        if what
    }
    return [{"path": display_path(paths[fqn]), "what": what} for fqn, what in tops.items()]
