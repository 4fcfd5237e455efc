"""One outermost `unsharded` block: it makes the parameters whole, and at its end gives all ranks rank 0's model."""

import operator
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwright._compat.data_uses import noting_data_uses
from shardwright._compat.module_calls import APPLY
from shardwright._compat.modules import parameter_table
from shardwright.distributed.control import digest
from shardwright.distributed.fingerprint import fingerprint
from shardwright.distributed.mesh import Mesh
from shardwright.engines.base import Engine, ParamInfo, param_info_of, register_alias
from shardwright.engines.whole import values
from shardwright.engines.whole.loose import BufferWatch, Visit, plain_tensors
from shardwright.engines.whole.structure import Attribute, Rearrangement, Structure
from shardwright.engines.whole.suspension import Suspension, infos_in, shadowing
from shardwright.engines.whole.weights import Weight
from shardwright.errors import ShardwrightError, listing
from shardwright.nested import raw_bytes
from shardwright.paths import display_path
from shardwright.planning.four_bit import Packing

_PLACE, _END = "sw.unsharded()", "the end of sw.unsharded()"
_ENTER_ON_ALL = "Every rank must enter the block. Put the `if` on the rank inside it."
_ONLY_INSIDE = "Inside sw.unsharded() one rank alone may use the model, but not make a call that takes all ranks."
_ON_A_COPY = "Make that change to copy.deepcopy(model) inside the block, or to the model before prepare()."

open_blocks: list["Block"] = []


@dataclass
class _Report:
    """What one rank has done inside the block. Weights and modules are named by their numbers."""

    touched: set[int] = field(default_factory=set)  # weights that may have been edited
    toggled: set[int] = field(default_factory=set)  # weights that were frozen or unfrozen
    cleared: set[int] = field(default_factory=set)  # weights whose training gradient was set to None
    packings: dict[int, Packing] = field(default_factory=dict)  # of 4-bit weights, which a merge may change
    buffers: set[int] = field(default_factory=set)  # modules
    settings: set[Attribute] = field(default_factory=set)
    rearrangement: Rearrangement = field(default_factory=Rearrangement)
    refusal: tuple[str, ...] = ()


class Block:
    """With a `suspension` the model has whole copies. Without, it keeps its own parameters and its engine runs on."""

    def __init__(self, mesh: Mesh, device: torch.device | None, suspends: bool) -> None:
        self.mesh, self.device = mesh, device
        self.suspension = Suspension(_PLACE) if suspends else None
        self.engines: list[Engine] = []
        self.weights: dict[ParamInfo, Weight] = {}
        self.structure, self.visit = Structure(), Visit()
        self.buffers = BufferWatch(self.structure)
        self.until_moved, self.until_end = ExitStack(), ExitStack()
        self.data_uses: set[int] = set()

    # Entering

    def add(self, part: nn.Module, engines: list[Engine]) -> None:
        """Takes in a model or a part of one. All ranks call it, after `meet`."""
        for weight in self.weights.values():
            weight.may_have_changed(self.data_uses)  # a new watch may mark the memory that it shares with this one
        infos = [info for info in infos_in(part) if info not in self.weights]
        tensors = self._suspend(part, engines, infos) if self.suspension else {info: info.tensor for info in infos}
        self.engines = list(dict.fromkeys([*self.engines, *engines]))
        known, by_tensor = set(self.structure.modules), {tensor: info for info, tensor in tensors.items()}
        by_tensor |= {weight.tensor: info for info, weight in self.weights.items()}
        self.weights |= {info: Weight(info, tensors[info]) for info in infos}
        if not all(weight.marked for weight in self.weights.values()):
            self.data_uses = self.until_end.enter_context(noting_data_uses())
        self.structure.add(part, _path_of(part, engines))
        self.buffers.add()
        for module in self.structure.modules[len(known) :]:
            for name, param in parameter_table(module).items():
                if param in by_tensor:
                    self.weights[by_tensor[param]].places.append((module, name))
        for info in infos:
            if tensors[info] is not info.tensor and info.tensor.grad is not None:
                self.weights[info].stand_for_gradient()
        if self.device is not None:
            loose = [t for engine in engines if engine.module is part for t in engine.additions.loose_tensors]
            unknown = [param for param in part.parameters() if param not in by_tensor]
            self.visit.move([*plain_tensors(part), *loose, *unknown], self.device)

        if self.suspension is None:
            for module in self.structure.modules[len(known) :]:
                self.until_moved.enter_context(shadowing(module, **{APPLY: _BeforeMoving(module, self._suspend_late)}))

    def _suspend_late(self) -> None:
        """Takes copies, on this rank alone, for a `.to()` to work on. It would take the engine's hooks off its own."""
        self.until_moved.close()
        self.suspension = Suspension(_PLACE)
        with torch.inference_mode(False), torch.no_grad():
            fulls = {info: weight.tensor.detach() for info, weight in self.weights.items()}
            for root in _roots(self.structure):
                self.suspension.add(root, self.engines, fulls, self.mesh.device)
            # Modules that were taken out may come back.
            for module in set(self.structure.modules) - self.suspension.modules:
                self.suspension.add(module, self.engines, {}, self.mesh.device)
        self.suspension.lock()
        for info, weight in self.weights.items():
            weight.touched, weight.tensor = True, self.suspension.wholes[info]

    def _suspend(self, part: nn.Module, engines: list[Engine], infos: list[ParamInfo]) -> dict[ParamInfo, torch.Tensor]:
        suspension, device = self.suspension, self.device or self.mesh.device
        assert suspension is not None
        suspension.unlock()
        try:
            for engine in engines:
                if engine.capabilities.shards_params and engine not in self.engines:
                    with engine.editing():  # which frees what a forward pass has left gathered
                        pass
            with self.mesh.control.propagating_errors(_PLACE):
                fulls = _allocate(infos, device)
            values.gather_into(fulls)
            suspension.add(part, engines, fulls, device)
        finally:
            suspension.lock()
        return suspension.wholes

    # Leaving

    def end(self) -> None:
        """Keeps rank 0's edits, and raises on all ranks if something cannot be kept. All ranks call it."""
        control = self.mesh.control
        if control.has_parted_from(_END):  # the other ranks have left already, with an error that says why
            return
        mine = self._report()
        if not control.barrier(_END, mine != _Report(), hint=_ONLY_INSIDE, wait="patient")[1]:
            return
        reports = control.gather(_END, mine)
        refusal = next((_on_rank(rank, each.refusal) for rank, each in enumerate(reports) if each.refusal), ())
        refusal = self._follow_structure(reports, bool(refusal)) or refusal
        weights, main = list(self.weights.values()), reports[0]
        edited = self._agree_on_values(reports)
        frozen = {weights[number].info: not weights[number].required_grad for number in main.toggled}
        for report in reports:
            for number in report.toggled - main.toggled:
                frozen[weights[number].info] = weights[number].required_grad
        self.resume()

        with ExitStack() as stack:
            for engine in dict.fromkeys(info.engine for info in edited):
                stack.enter_context(engine.editing())
            for info, value in edited.items():
                values.write_back(info, value)
        for number, packing in main.packings.items():
            weights[number].info.packing = packing
        if any(info.spec.is_sharded for info in edited) and self.mesh.device.type != "cpu":
            torch.accelerator.synchronize(self.mesh.device)  # a backward pass gathers on a stream that waits for none
        for info, requires_grad in frozen.items():
            info.tensor.requires_grad_(requires_grad)
        self._clear_gradients([weights[n].info for n in set.intersection(*(report.cleared for report in reports))])
        if any(report.touched or report.rearrangement.children for report in reports):
            settings = set().union(*(report.settings for report in reports))
            self.structure.write_settings(control.broadcast(self.structure.read_settings(settings)))
        if (changed := set().union(*(report.buffers for report in reports))) and control.size > 1:
            self.buffers.follow_main(changed, self.mesh)
        if refusal:
            raise ShardwrightError(*refusal)

    def resume(self) -> None:
        """Gives the model back to its engine, with no exchange. It may be called again."""
        self.until_moved.close()
        self.until_end.close()
        weights, self.weights = self.weights, {}
        for weight in weights.values():
            # An optimizer that was built inside the block can be prepared afterwards.
            for tensor in (weight.tensor, *weight.held()):
                if tensor is not None and param_info_of(tensor) is None:
                    register_alias(tensor, weight.info)
            weight.put_back()
            weight.end()
        self.visit.end()
        self.buffers.bring_home()
        suspension, self.suspension = self.suspension, None
        if suspension is not None:
            suspension.resume()
            for weight in weights.values():
                weight.retire()

    def _report(self) -> _Report:
        weights = list(self.weights.values())
        return _Report(
            touched={n for n, weight in enumerate(weights) if weight.may_have_changed(self.data_uses)},
            toggled={n for n, weight in enumerate(weights) if weight.tensor.requires_grad != weight.required_grad},
            cleared={n for n, weight in enumerate(weights) if weight.gradient_was_cleared()},
            packings={n: Packing.of(weight.current()) for n, weight in enumerate(weights) if weight.was_repacked()},
            buffers=self.buffers.changed_modules(),
            settings=self.structure.changed_settings(),
            rearrangement=self.structure.rearrangement(),
            refusal=self._refusal(),
        )

    def _refusal(self) -> tuple[str, ...]:
        weights = self.weights.values()
        if obstacle := next(filter(None, (weight.obstacle() for weight in weights)), "") or self._new_tie():
            return f"{obstacle} inside sw.unsharded(), which a prepared model cannot follow. It was undone.", _ON_A_COPY
        if left := [display_path(weight.info.path) for weight in weights if weight.has_own_gradient()]:
            return (
                f"a backward pass inside sw.unsharded() left gradients in {listing(left, 3)}, which no step will see.",
                "Train outside the block. To look at gradients inside it, use torch.autograd.grad(), or call "
                "model.zero_grad() before it ends.",
            )
        return ()

    def _new_tie(self) -> str:
        """Names a weight that has been registered in a further place, where its engine would not look for it."""
        by_tensor = {weight.tensor: weight for weight in self.weights.values()}
        for root in _roots(self.structure):
            for module in root.modules():
                for name, param in parameter_table(module).items():
                    if param in by_tensor and (module, name) not in by_tensor[param].places:
                        return f"{display_path(by_tensor[param].info.path)} was tied to another weight or moved"
        return ""

    def _follow_structure(self, reports: list[_Report], undo: bool) -> tuple[str, ...]:
        """Gives all ranks rank 0's modules. If that cannot be done, it undoes all changes and returns a refusal."""
        main = reports[0].rearrangement
        other = next((rank for rank, report in enumerate(reports) if report.rearrangement != main), None)
        if undo:
            self.structure.arrange(Rearrangement())
        elif other is not None:
            additions = main.additions() or reports[other].rearrangement.additions()
            self.structure.arrange(Rearrangement() if additions else main)
            if additions:
                return (
                    f"{listing(map(self.structure.path_of, additions), 3)}: added inside sw.unsharded(), but not alike "
                    f"on ranks 0 and {other}. It was undone.",
                    "Add it on every rank, or to copy.deepcopy(model) inside the block.",
                )
        return ()

    def _agree_on_values(self, reports: list[_Report]) -> dict[ParamInfo, torch.Tensor]:
        """Returns rank 0's value of each weight that some rank has edited. Only those that differ are sent."""
        control, weights = self.mesh.control, list(self.weights.values())
        numbers = sorted(set().union(*(report.touched for report in reports)))
        current = {number: weights[number].value() for number in numbers}
        prints = control.gather(
            _END, {n: fingerprint(value) if control.size > 1 else 0 for n, value in current.items()}
        )
        memories = {id(weight.memory.untyped_storage()) for weight in weights if weight.memory.layout == torch.strided}
        edited = {}
        for number, value in current.items():
            weight = weights[number]
            if any(theirs[number] != prints[0][number] for theirs in prints):
                if weight.info.format.library_owned and not weight.info.spec.is_sharded:
                    continue  # whose library may repack it at its first use
                value = self._broadcast(value)
            elif not all(number in report.touched for report in reports):
                continue  # it is what a rank has that left it alone
            elif not weight.is_in_place():
                if id(value.untyped_storage()) in memories:  # another weight's, which may be written first
                    value = value.clone()
            elif weight.tensor is weight.info.tensor:
                continue
            edited[weight.info] = value
        return edited

    def _broadcast(self, value: torch.Tensor) -> torch.Tensor:
        """Returns rank 0's tensor. A whole copy that needs no conversion receives it, so that no memory is added."""
        message = value.to(self.mesh.device, memory_format=torch.contiguous_format, copy=self.suspension is None)
        message = message.contiguous()
        dist.broadcast(raw_bytes(message), 0, self.mesh.job.group)
        return message.to(value.device)

    def _clear_gradients(self, infos: list[ParamInfo]) -> None:
        """Follows a `model.zero_grad()` that all ranks have called inside the block."""
        for engine in dict.fromkeys(info.engine for info in infos):
            if all(info in infos for info in engine.params if info.tensor.grad is not None):
                engine.gradient_state.zero_grad(True)
            else:
                engine.clear_gradients([info for info in infos if info.engine is engine])


class _BeforeMoving:
    """Stands in for the method behind a module's `.to()`. A copy of the module gets the one that it stands in for."""

    def __init__(self, module: nn.Module, callback: Callable[[], None]) -> None:
        self.module, self.callback = module, callback
        self.earlier = vars(module).get(APPLY) or partial(getattr(type(module), APPLY), module)

    def __call__(self, change: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        trials = [torch.empty(0, dtype=param.dtype, device=param.device) for param in self.module.parameters()]
        if any(change(trial) is not trial for trial in trials):
            self.callback()
        return self.earlier(change, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ([self.earlier], 0)


def meet(mesh: Mesh, part: nn.Module) -> None:
    """Waits for all ranks to enter with the same part of the model."""
    names = digest([info.fqn for info in infos_in(part)])
    low, high = mesh.control.barrier(_PLACE, names, hint=_ENTER_ON_ALL, wait="wary")
    if low != high:
        raise ShardwrightError("the ranks gave sw.unsharded() different parts of the model.", "Give it the same one.")


def _allocate(infos: list[ParamInfo], device: torch.device) -> dict[ParamInfo, torch.Tensor]:
    try:
        return {info: values.allocate(info, device) for info in infos}
    except torch.OutOfMemoryError:
        pass  # raising in here would keep what was allocated alive, through the traceback
    raise ShardwrightError(
        f"the whole weights ({sum(info.nbytes for info in infos) / 2**30:.1f} GiB) do not fit on {device}.",
        "Pass device='cpu' to sw.unsharded(), or give it a part of the model.",
    )


def _path_of(part: nn.Module, engines: list[Engine]) -> str:
    return next((path for engine in engines for path, module in engine.module.named_modules() if module is part), "")


def _roots(structure: Structure) -> list[nn.Module]:
    children = {child for table in structure.children for child in table.values()}
    return [module for module in structure.modules if module not in children]


def _on_rank(rank: int, lines: tuple[str, ...]) -> tuple[str, ...]:
    return (f"on rank {rank}, {lines[0]}", *lines[1:])
