"""Runs the trials of one model on all ranks, and words the refusal. Every rank takes the same steps."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from shardwright.distributed.mesh import Mesh
from shardwright.errors import ShardwrightError
from shardwright.paths import ancestors, display_path
from shardwright.planning.plan import ModelPlan, Plan
from shardwright.transforms.context_parallel.layout import Layout
from shardwright.transforms.proof.comparison import Finding, compare
from shardwright.transforms.proof.lockstep import PLACE, Lockstep, Parted
from shardwright.transforms.proof.runs import Results, Run, Trial
from shardwright.transforms.proof.subjects import Subject, candidate_layouts

T = TypeVar("T")
_SEEDS = 3  # for a trial in which rounding may have changed a router's choice
_CONTEXT_FIX = (
    "A block may mix tokens only in scaled_dot_product_attention or transformers' attention interface, and must get "
    "positions and masks as arguments. If the block is yours, change it so. Otherwise leave context_parallel out."
)
_BESIDE_OUTPUT_FIX = (
    "Its blocks' outputs are equal, so the model may read what a block keeps beside its output, such as a balancing "
    "loss on self. That is of one rank's tokens. Have the block return a score for each token, and reduce it outside "
    "the blocks, or leave context_parallel out."
)
_TENSOR_FIX = (
    "Between a column layer and its row layer each rank has some of the features, and nothing there may mix them. "
    "Take these layers out of the model's tp_plan if it has one, or leave tensor_parallel out."
)


class Prover:
    def __init__(self, model: ModelPlan, mesh: Mesh, chunked_loss: bool) -> None:
        self.model, self.mesh, self.chunked_loss = model, mesh, chunked_loss

    def prove(self, subjects: list[Subject], splits_sequence: bool = True) -> dict[str, Layout]:
        """Returns how to split each block's sequence, or raises on every rank."""
        candidates: dict[str, list[Layout]] = {}
        with self.mesh.control.propagating_errors(PLACE):
            if splits_sequence and self.mesh.context.size > 1:
                candidates = candidate_layouts(subjects, self.mesh.device)
        first_refusals: dict[str, ShardwrightError] = {}
        while True:
            layouts = {fqn: found[0] for fqn, found in candidates.items()}
            failed = self._first_failure(subjects, layouts)
            if failed is None:
                return layouts
            subject, trial, finding = failed
            block = self._block_of(finding.fqn)
            if block not in first_refusals:
                first_refusals[block] = self._refusal(trial, finding)
            if len(candidates.get(block, ())) < 2:
                raise first_refusals[block]
            kinds = subject.seen.first_of_kind
            for fqn in candidates:
                if kinds.get(fqn) == kinds[block]:
                    candidates[fqn] = candidates[fqn][1:]

    def _first_failure(
        self, subjects: list[Subject], layouts: dict[str, Layout]
    ) -> tuple[Subject, Trial, Finding] | None:
        splits_layers = bool(self.model.styles)
        for subject in subjects if layouts or splits_layers else ():
            base = Trial(
                model=self.model,
                entry=subject.entry,
                probe=subject.probes[0],
                portable=subject.portable,
                left_out=subject.seen.repeats(),
                layouts=layouts,
                splits_layers=splits_layers,
                chunked_loss=self.chunked_loss and not subject.entry,
            )
            for trial, whole in self._trials(subject, base):
                if finding := self._finding(trial, whole):
                    return subject, trial, finding
        return None

    def _trials(self, subject: Subject, base: Trial) -> Iterator[tuple[Trial, Results]]:
        """Yields those that run whole, with their results."""
        simpler = [replace(base, left_out={}), replace(base, left_out={}, chunked_loss=False)]
        if not any(info.trains for info in self.model.tensors):
            simpler.append(replace(base, backward=False))
        for trial in (base, *simpler):
            if isinstance(whole := self._whole(trial), Results):
                break
        else:
            raise unprovable(self.model, whole)
        yield trial, whole
        others = [replace(trial, probe=probe) for probe in subject.probes[1:]]
        if trial.layouts:  # one between a rank's part of the sequence and all of it
            for limit in subject.seen.limits:
                others.append(replace(others[-1] if others else trial, settings={limit: trial.probe.length * 2 // 3}))
        for other in others:
            if isinstance(whole := self._whole(other), Results):
                yield other, whole

    def _whole(self, trial: Trial) -> Results | str:
        """Returns why it fails, if it does on any rank."""
        results, failure = Results(), ""
        try:
            results = Run(trial, self.mesh).run()
            if any(each.isnan().any() for each in results.outputs):
                failure = "its output is not a number"
        except Exception as error:
            failure = _text(error)
        return next(filter(None, self._from_all(failure)), results)

    def _finding(self, trial: Trial, whole: Results) -> Finding | None:
        for seed in range(1, _SEEDS + 1):
            finding = self._compared(trial, whole)
            if finding is None or not any(self._from_all(whole.has_close_call)):
                break
            trial = replace(trial, seed=seed)
            if not isinstance(again := self._whole(trial), Results):
                break
            whole = again
        return finding

    def _compared(self, trial: Trial, whole: Results) -> Finding | None:
        lockstep = Lockstep(self.mesh.control)
        run = Run(trial, self.mesh, lockstep)
        try:
            with lockstep.running():
                finding = compare(whole, run.run(), self.mesh.context)
        except Exception as error:
            is_consequence = isinstance(error, Parted)  # of another rank's failure, if there is one
            finding = Finding((0, is_consequence), run.place, f"it raises {_text(error)}")
        return min(filter(None, self._from_all(finding)), default=None)

    def _from_all(self, value: T) -> list[T]:
        """Returns the ranks' values, which costs one barrier if none is true."""
        control = self.mesh.control
        return control.gather(PLACE, value) if control.barrier(PLACE, int(bool(value)))[1] else [value]

    def _block_of(self, fqn: str) -> str:
        return next((above for above in ancestors(fqn) if above in self.model.blocks), "")

    def _refusal(self, trial: Trial, finding: Finding) -> ShardwrightError:
        blames_context = bool(trial.layouts)
        if trial.layouts and trial.splits_layers:
            alone = replace(trial, splits_layers=False)
            whole = self._whole(alone)
            found = self._finding(alone, whole) if isinstance(whole, Results) else None
            blames_context, finding = found is not None, found or finding
        size = self.mesh.context.size if blames_context else self.mesh.tensor.size
        module, block = self.model.survey.by_fqn.get(finding.fqn), self._block_of(finding.fqn)
        where = f"{display_path(finding.fqn)} ({type(module).__name__})"
        where += f", in the block {display_path(block)}" if block not in ("", finding.fqn) else ""
        context_fix = _CONTEXT_FIX if block else _BESIDE_OUTPUT_FIX
        changed = "".join(f", with {name} lowered to {value}" for (name, _), value in trial.settings.items())
        return ShardwrightError(
            f"{'context' if blames_context else 'tensor'}_parallel={size} cannot split {where}.",
            f"It was run whole and split on {trial.probe.name}{changed}. When split, {finding.what.rstrip('.')}.",
            context_fix if blames_context else _TENSOR_FIX,
        )


def require_something_split(plan: Plan) -> None:
    """A model beside one that is split, or one that is frozen, may run whole on every rank."""
    trained = [model for model in plan.models if any(info.trains for info in model.tensors)]
    if plan.mesh.context.size == 1 or not trained or any(model.layouts for model in plan.models):
        return
    model = trained[0]
    why = "none of its blocks takes a sequence" if model.blocks else "it has no repeated modules"
    raise ShardwrightError(
        f"context_parallel={plan.mesh.context.size} splits the sequence inside blocks, and "
        f"{type(model.survey.root).__name__} has nothing to split: {why}.",
        "Name its layers with blocks=, prepare it in one call with a model that is split, or leave the option out.",
    )


def unprovable(model: ModelPlan, failure: object) -> ShardwrightError:
    return ShardwrightError(
        f"{type(model.survey.root).__name__} cannot be split, because that cannot be proved exact.",
        f"A copy of it with made-up fp32 weights fails ({failure}).",
        "Leave context_parallel and tensor_parallel out.",
    )


def _text(error: Exception) -> str:
    return str(error) if isinstance(error, (ShardwrightError, Parted)) else f"{type(error).__name__}: {error}"
