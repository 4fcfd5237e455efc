"""`save_pretrained` of a prepared model and its parts. The main rank runs the library's own code, on a stand-in.

| the weights | who must call | the other ranks |
|---|---|---|
| are sharded | every rank | send the shards that the main rank asks for |
| are whole, or given as `state_dict=` | any rank | wait for the main rank if it makes the same call |
"""

import inspect
import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwright.checkpoint import drafts
from shardwright.checkpoint.adapters import has_adapter
from shardwright.checkpoint.fetching import Fetch, Source, fetch_locally, run_on_main, source_of
from shardwright.checkpoint.replacing import replacing
from shardwright.checkpoint.stand_in import deferred, parameter_sources, stand_in
from shardwright.checkpoint.state import before_storing, engines_in
from shardwright.distributed.attendance import Errand, require_all_ranks
from shardwright.distributed.control import ControlChannel
from shardwright.distributed.world import current_world
from shardwright.engines.base import Engine
from shardwright.engines.full_tensors import holds_shards, is_shard
from shardwright.engines.whole.block import open_blocks
from shardwright.engines.whole.suspension import shadowing
from shardwright.errors import ShardwrightError
from shardwright.nested import is_dtensor, local_tensor
from shardwright.paths import display_path
from shardwright.planning.tensor_info import TensorInfo
from shardwright.step.unsharded import unsharded
from shardwright.transforms.override import Override

_METHODS = ("save_pretrained", "save_lora_adapter")
_LIBRARIES = ("transformers", "peft", "diffusers", "huggingface_hub")
_GIVEN = "state_dict: "  # sets the keys of a given state dict apart from the model's


def guard_saving(engine: Engine) -> None:
    if engine.capabilities.one_process:
        return
    for module in engine.module.modules():
        if _is_embedder(module):
            if engine.capabilities.shards_params and not isinstance(vars(module).get("save"), _SaveEmbedder):
                _SaveEmbedder(module, "save")
            continue
        for name in _METHODS:
            if hasattr(type(module), name) and inspect.isfunction(inspect.getattr_static(type(module), name, None)):
                # A script's own method may well make calls that need every rank, and on whole weights it can.
                is_wanted = _is_from_library(module, name) or engine.capabilities.shards_params
                if is_wanted and not isinstance(vars(module).get(name), _Save):
                    _Save(module, name)


def _is_from_library(module: nn.Module, name: str) -> bool:
    return getattr(type(module), name).__module__.partition(".")[0] in _LIBRARIES


def _is_embedder(module: nn.Module) -> bool:
    """Whether it is a whole model of sentence-transformers, whose `save_pretrained` calls its `save`."""
    method = getattr(type(module), "save_pretrained", None)
    return getattr(method, "__module__", "").partition(".")[0] == "sentence_transformers"


class _SaveEmbedder(Override):
    """sentence-transformers runs the model itself to write its card, so it needs whole weights and not a stand-in."""

    def __call__(self, path: Any, *args: Any, **kwargs: Any) -> None:
        if path is None or not holds_shards(self.module):
            return self.__wrapped__(path, *args, **kwargs)
        control, place = current_world().control, "save_pretrained()"
        require_all_ranks(control, place, "Call it on every rank, or on one inside `with sw.unsharded(model):`.")
        paths = control.gather(place, os.path.abspath(path))
        with control.propagating_errors(place), unsharded(self.module, "cpu"):
            if paths.index(paths[control.rank]) == control.rank:
                self.__wrapped__(path, *args, **kwargs)


class _Save(Override):
    """Stands in for a method that writes the module into a folder."""

    stays_when_unsharded = True  # so that ranks which all call it do not write the same files at once

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_sharded = holds_shards(self.module)
        if not is_sharded and not (torch.distributed.is_initialized() and _is_from_library(self.module, self.name)):
            return self.__wrapped__(*args, **kwargs)
        call, control = _Call(self.module, self.name, args, kwargs), current_world().control
        errand, state = Errand(control), call.argument("state_dict")
        if is_sharded and (state is None or any(map(is_shard, state.values()))):
            hint = (
                "Call it on every rank, and rank 0 writes. Or use sw.export(model, path), or save on one rank inside "
                "`with sw.unsharded(model):`."
            )
            if require_all_ranks(control, call.place, hint, unless=errand.has_begun):
                return call.save_together(control)
        if control.size == 1:
            call.save_alone()
        elif control.rank == 0:
            errand.run(call.save_alone)
        else:
            written = errand.result(call.place)
            # The main rank may not have called, or have written to another path, or to a disk of its own.
            if call.argument("is_main_process", True) and not call.sees(written):
                if not is_sharded:
                    with _writing_on_any_rank(self.module):
                        call.save(self.__wrapped__)  # without a copy on the host for each rank of a node
                elif state:
                    call.save_alone()
        return call.result


def _writing_on_any_rank(module: nn.Module) -> AbstractContextManager[None]:
    """transformers writes nothing on another rank than 0, but inside `unsharded` any rank may save alone."""
    if open_blocks and hasattr(module, "should_save_on_this_rank"):
        return shadowing(module, should_save_on_this_rank=bool)
    return nullcontext()


class _Call:
    """One call of the method, with its arguments."""

    def __init__(self, module: nn.Module, name: str, args: Any, kwargs: Any) -> None:
        self.module, self.name, self.place = module, name, f"{name}()"
        signature = inspect.signature(getattr(type(module), name))
        self.bound = signature.bind(module, *args, **kwargs)
        rest = [each.name for each in signature.parameters.values() if each.kind is each.VAR_KEYWORD]
        self.keywords: dict[str, Any] = self.bound.arguments.get(rest[0], {}) if rest else {}
        self.folder: Path | None = None  # known only for a library's method
        if _is_from_library(module, name) and (path := self.argument("save_directory")) is not None:
            self.folder = Path(path)
        self.result: Any = None

    def argument(self, name: str, default: Any = None) -> Any:
        return self.bound.arguments.get(name, self.keywords.get(name, default))

    def replace(self, name: str, value: Any) -> None:
        (self.bound.arguments if name in self.bound.arguments else self.keywords)[name] = value

    def save_together(self, control: ControlChannel) -> Any:
        """Saves sharded weights. All ranks call it."""
        path = os.path.abspath(self.folder or "") if self.argument("is_main_process", True) else None
        paths = control.gather(self.place, path)
        if other := next((rank for rank, theirs in enumerate(paths) if theirs not in (None, paths[0])), 0):
            raise ShardwrightError(
                f"rank {other} asks {self.place} to write to {paths[other]}, but only rank 0 writes sharded weights.",
                "Name one folder on every rank, and pass is_main_process=True on rank 0, or leave it out.",
            )
        before_storing(engines_in(self.module), self.place)
        state: Mapping[str, Any] = self.argument("state_dict") or {}
        shards = {_GIVEN + key: source_of(value) for key, value in state.items() if is_shard(value)}

        def work(fetch: Fetch) -> None:
            if shards:
                self.replace("state_dict", _with_full_tensors(state, shards, fetch))
            self.save_stand_in(fetch)

        run_on_main(control, self.place, parameter_sources(self.module) | shards, work)
        return self.result

    def save_alone(self) -> dict[str, int]:
        """Saves without the other ranks, and returns the time at which each file was written."""
        sources, state = parameter_sources(self.module), self.argument("state_dict") or {}

        def fetch(key: str) -> torch.Tensor:
            if not is_shard(sources[key]):
                return fetch_locally(sources[key])
            if key not in state:
                raise ShardwrightError(
                    f"{self.place} reads {display_path(key)}, which is sharded and is not in state_dict=.",
                    "Leave state_dict out, and call it on every rank.",
                )
            return fetch_locally(state[key])

        with torch.inference_mode(False), torch.no_grad():
            return self.save_stand_in(fetch)

    def sees(self, written: dict[str, int] | None) -> bool:
        """Whether this rank finds in its folder the files that the main rank has written."""
        if written is None or self.folder is None or self.argument("push_to_hub"):
            return written is not None
        with suppress(OSError):
            return bool(written) and all((self.folder / n).stat().st_mtime_ns == t for n, t in written.items())
        return False

    def save_stand_in(self, fetch: Fetch) -> dict[str, int]:
        reads_base = not has_adapter(self.module) and self.argument("state_dict") is None
        return self.save(getattr(stand_in(self.module, fetch, with_four_bit=reads_base), self.name))

    def save(self, method: Callable[..., Any]) -> dict[str, int]:
        folder = self.folder

        def run() -> None:
            self.result = method(*self.bound.args[1:], **self.bound.kwargs)

        # The name of a repository on the Hub is taken from the folder's, and a file is the library's to refuse.
        if folder is None or self.argument("push_to_hub") or folder.is_file():
            run()
            return {}
        return self.save_by_drafts(folder, run)

    def save_by_drafts(self, folder: Path, run: Callable[[], None]) -> dict[str, int]:
        given = self.argument("save_directory")
        try:
            with replacing(folder) as replacement, replacement.draft_folder() as stage:
                if (folder / "README.md").is_file():  # the libraries keep or extend a model card that is there
                    shutil.copyfile(folder / "README.md", stage / "README.md")
                self.replace("save_directory", str(stage))
                run()
        except drafts.CannotRename:  # a mounted bucket, to which the library can write as it always does
            self.replace("save_directory", given)
            run()
            written = [file for file in folder.iterdir() if file.is_file()]
        else:
            written = list(replacement.files)
        return {str(file.relative_to(folder)): file.stat().st_mtime_ns for file in written}


def _with_full_tensors(state: Mapping[str, Any], shards: dict[str, Source], fetch: Fetch) -> dict[str, Any]:
    """Returns the state dict with deferred tensors in place of shards. Tied entries stay one tensor."""
    full, known = dict(state), dict[object, torch.Tensor]()
    for key, source in shards.items():
        identity: object = source
        if not isinstance(source, TensorInfo) and is_dtensor(source):
            identity = local_tensor(source).data_ptr(), source.shape, source.dtype
        if identity not in known:
            known[identity] = deferred(source, partial(fetch, key))
        full[key.removeprefix(_GIVEN)] = known[identity]
    return full
