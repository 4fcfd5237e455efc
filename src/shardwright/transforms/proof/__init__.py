"""Proves that context and tensor parallelism leave a model's numbers as they are, or refuses the model.

The model's double (`planning/doubles`) runs twice on each probe: whole, and split by the real transforms over the real
ranks. The model itself does not run. Only a job with one of the two options imports this package.

| module | job |
|---|---|
| `subjects` | finds inputs on which the double runs, and how each block's arguments follow the sequence |
| `observation` | sorts the blocks into kinds, of which one each is run |
| `runs`, `comparison` | run the double and compare the results |
| `lockstep` | keeps one rank's failure from leaving the others in a collective |
| `prover` | chooses the trials, and words the refusal |
| `first_call` | does the same later, for a model whose inputs are unknown |
| `rehearsal` | tries a split sequence in one process, for advice |
"""

from dataclasses import replace

from shardwright.distributed.device import CPU
from shardwright.distributed.mesh import Mesh
from shardwright.distributed.world import World
from shardwright.garbage import without_collections
from shardwright.paths import ancestors
from shardwright.planning.example import Example
from shardwright.planning.plan import ModelPlan, Plan
from shardwright.transforms.proof.first_call import Postponed
from shardwright.transforms.proof.lockstep import PLACE
from shardwright.transforms.proof.prover import Prover, require_something_split
from shardwright.transforms.proof.rehearsal import RANKS, passes_alone
from shardwright.transforms.proof.runs import Trial
from shardwright.transforms.proof.subjects import Finder, Subject, blocks_with_unproved_layers, candidate_layouts

_EXAMPLE = "a part of example="


@without_collections()
def prove_splits(plan: Plan, example: Example | None) -> list[Postponed]:
    """Fills in each model's `layouts`, or raises on every rank. Returns the proofs that need a first batch to end."""
    mesh, postponed = plan.mesh, []
    _start_groups(mesh)
    for planned in plan.models:
        model = _without_blocks_in_pairs(planned)
        if not (model.styles or (model.blocks and mesh.context.size > 1)):
            continue
        finder = Finder(model, mesh.device, mesh.context.size)
        given = finder.on_shared_batch(_EXAMPLE, *example.call, mesh.control) if example else None
        with mesh.control.propagating_errors(PLACE):
            whole = _with_made_up(finder, given)
            alone = finder.blocks_alone(blocks_with_unproved_layers(model, whole) if whole else model.blocks)
        prover = Prover(model, mesh, plan.options.chunked_loss)
        if whole:
            planned.layouts = model.layouts = prover.prove(whole)
            prover.prove(alone, splits_sequence=False)
        else:
            prover.prove(alone)
            postponed.append(Postponed(model, plan))
    if not postponed:
        require_something_split(plan)
    return postponed


def _without_blocks_in_pairs(model: ModelPlan) -> ModelPlan:
    """Where a pair reaches across blocks, as in a Sequential of layers, no one of them has whole inputs and outputs."""
    owners = {region.owner for region in model.regions}
    blocks = tuple(fqn for fqn in model.blocks if owners.isdisjoint(ancestors(fqn)[1:]))
    return model if blocks == model.blocks else replace(model, blocks=blocks)


class Unproved:
    """What one process can find out about splitting a model's sequence, for a prediction or for advice."""

    def __init__(self, model: ModelPlan, example: Example) -> None:
        self.model = model
        finder = Finder(model, CPU, RANKS)
        self.subject = finder.on_batch(_EXAMPLE, *example.call) or finder.on_made_up()
        candidates = candidate_layouts([self.subject], CPU) if self.subject else {}
        # Those that the proof would try first.
        self.layouts = {fqn: found[0] for fqn, found in candidates.items()}

    def would_pass(self, world: World) -> bool:
        """Compares outputs alone, on one probe."""
        subject = self.subject
        if subject is None or not self.layouts:
            return False
        trial = Trial(
            model=self.model,
            entry="",
            probe=subject.probes[0],
            portable=subject.portable,
            left_out=subject.seen.repeats(),
            layouts=self.layouts,
            splits_layers=False,
            chunked_loss=False,
            backward=False,
        )
        return passes_alone(trial, world)


def _with_made_up(finder: Finder, given: Subject | None) -> list[Subject]:
    """Made-up tokens add padding and packing to a real batch. Made-up vectors would only be a worse guess."""
    return [each for each in (given, finder.on_made_up(vectors=given is None)) if each]


def _start_groups(mesh: Mesh) -> None:
    """All ranks start a group together, so that is not left to code that may fail on one."""
    if mesh.context.size > 1:
        _ = mesh.context.group
    if mesh.tensor.size > 1:
        _ = mesh.tensor_mesh
