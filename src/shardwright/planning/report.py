"""A plan in words, and as JSON."""

from dataclasses import asdict
from typing import Any

from shardwright.log import dtype_text, size_text
from shardwright.paths import key_of, lineage, shown
from shardwright.planning.plan import Memory, ModelPlan, Plan

_PRECISIONS = {"bf16": "bf16 mixed", "fp16": "fp16 mixed", "auto": "the model's dtypes"}
_MOST_LINES = 8


def summary(plan: Plan, instead_of_engine: str = "") -> str:
    """What `prepare` logs: one line, and what it changed."""
    blocks = sum(len(model.blocks) for model in plan.models) if plan.traits.weights else 0
    precision = _PRECISIONS.get(plan.options.precision, plan.options.precision)
    head = f"{plan.traits.label} on {plan.ranks} × {plan.device.type}, {precision}, "
    head += f"{blocks} blocks, " * bool(blocks) + f"about {size_text(plan.memory.total)} of state a rank"
    head = f"{instead_of_engine} on {plan.device}, {precision}" if instead_of_engine else head
    lines = [f"  {'engine':<12}{plan.reason}"] if plan.options.engine == "auto" and plan.ranks > 1 else []
    for verb, found in _changes(plan).items():
        lines += [f"  {verb:<12}{change['path']}  {change['what']}" for change in found[:_MOST_LINES]]
        lines += [f"  {verb:<12}and {len(found) - _MOST_LINES} more"] * (len(found) > _MOST_LINES)
    return "\n".join([head, *lines])


def report(plan: Plan) -> str:
    memory, lines = plan.memory, [summary(plan)]
    if plan.options.engine != "auto" or plan.ranks == 1:
        lines.append(f"  {'engine':<12}{plan.reason}")
    for model in plan.models:
        kinds = [type(model.survey.by_key[key]).__name__ for key in model.blocks]
        lines += [f"  {'blocks':<12}{kinds.count(kind)} × {kind}" for kind in dict.fromkeys(kinds)]
        lines += [f"  {'warning':<12}{warning}" for warning in model.warnings]
    lines.append(
        f"  {'memory':<12}weights {size_text(memory.weights)}, gradients {size_text(memory.gradients)}, "
        f"optimizer state {size_text(memory.optimizer)} ({', '.join(_optimizers(plan)) or 'nothing trains'}); "
        "activations are not included"
    )
    lines += [f"  {'offloaded':<12}{size_text(memory.host)} on the host"] * bool(memory.host)
    if not plan.fits:
        lines.append(f"  {'warning':<12}this does not fit in the device's {size_text(plan.capacity or 0)}")
    return "\n".join(lines)


def as_dict(plan: Plan) -> dict[str, Any]:
    weights = [tensor for model in plan.models for tensor in model.tensors if tensor.found.kind == "parameter"]
    return {
        "engine": plan.traits.engine,
        "zero_stage": plan.traits.stage,
        "reason": plan.reason,
        "precision": plan.options.precision,
        "world_size": plan.ranks,
        "device": plan.device.type,
        "device_memory": plan.capacity,
        "parameters": sum(tensor.shape.numel() for tensor in weights),
        "trained_parameters": sum(tensor.shape.numel() for tensor in weights if tensor.trains),
        "optimizers": _optimizers(plan),
        "blocks": [key for model in plan.models for key in model.blocks],
        **_changes(plan),
        "memory": _memory(plan.memory),
        "fits": plan.fits,
        "engines": {k: {"refused": v} if isinstance(v, str) else _memory(v) for k, v in plan.alternatives.items()},
        "warnings": [warning for model in plan.models for warning in model.warnings],
    }


def _memory(memory: Memory) -> dict[str, int]:
    return {**asdict(memory), "total": memory.total}


def _optimizers(plan: Plan) -> list[str]:
    return list(dict.fromkeys(t.needs.name for model in plan.models for t in model.tensors if t.needs))


def _changes(plan: Plan) -> dict[str, list[dict[str, str]]]:
    changes: dict[str, list[dict[str, str]]] = {"registered": [], "cast": [], "moved": []}
    for model in plan.models:
        training = {key for t in model.tensors if t.trains and t.found.hidden for key in lineage(t.found.key)}
        parts = {path: type(module).__name__ for path, module in model.survey.hidden.items()}
        parts |= {f.path: "Parameter" for f in model.survey.tensors if f.kind == "parameter" and not f.homes}
        for path, kind in parts.items():
            state = "trains" if key_of(path) in training else "frozen"
            changes["registered"].append({"path": shown(path), "what": f"{kind}, {state}"})
        casts = {t.found.key: _arrow(t.found.tensor.dtype, t.dtype) for t in model.tensors if t.dtype.is_floating_point}
        moves = {t.found.key: _arrow(t.found.tensor.device, t.device) for t in model.tensors}
        buffers = {t.found.key for t in model.tensors if t.found.kind != "parameter"}
        changes["cast"] += _grouped(model, {key: what for key, what in casts.items() if what or key not in buffers})
        changes["moved"] += [] if model.keeps_device_map else _grouped(model, moves)
    return changes


def _arrow(old: object, new: object) -> str:
    return "" if old == new else f"{dtype_text(old)} → {dtype_text(new)}"


def _grouped(model: ModelPlan, by_key: dict[str, str]) -> list[dict[str, str]]:
    """Each change once, at the highest module all of whose tensors share it."""
    if not any(by_key.values()):
        return []
    below: dict[str, set[str]] = {}
    for key, what in by_key.items():
        for above in lineage(key):
            below.setdefault(above, set()).add(what)
    paths = {key_of(path): path for path in (*model.survey.modules, *(f.path for f in model.survey.tensors))}
    tops = {
        next(k for k in lineage(key)[::-1] if len(below[k]) == 1 and k in paths): what
        for key, what in by_key.items()
        if what
    }
    return [{"path": shown(paths[key]), "what": what} for key, what in tops.items()]
