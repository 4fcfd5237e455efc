"""Sends what a script saves under `check` to a scratch folder.

The calls still run, so one that only some ranks make, or that is refused, fails as it would in training.
"""

import os
from pathlib import Path
from typing import Any

import shardwright
from shardwright._compat.patching import patched
from shardwright.cli.patches import around, change_argument


class Outputs:
    """Each path of the script's has its counterpart under `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def moved(self, path: Any) -> Any:
        if not isinstance(path, (str, os.PathLike)):
            return path
        whole = Path(os.path.abspath(os.path.expanduser(path)))
        return str(whole if whole.is_relative_to(self.folder) else self.folder.joinpath(*whole.parts[1:]))

    def moved_if_saved(self, path: Any) -> Any:
        moved = self.moved(path)
        return moved if isinstance(moved, str) and os.path.exists(moved) else path

    def turn_off(self) -> None:
        """For the run in one process, which is inside an accumulation window where the ranks are between steps."""
        for name in ("save", "export"):
            setattr(shardwright, name, lambda *_, **__: None)
        for name in ("save_state", "save_model"):
            setattr(shardwright.Accelerator, name, lambda *_, **__: None)

    def redirect(self) -> None:
        accelerator = shardwright.Accelerator
        change_argument(shardwright, "save", "path", 0, self.moved)
        change_argument(shardwright, "export", "path", 1, self.moved)
        change_argument(shardwright, "load", "path", 0, self.moved_if_saved)
        change_argument(accelerator, "save_model", "save_directory", 2, self.moved)
        change_argument(accelerator, "save_state", "output_dir", 1, self.moved)
        change_argument(accelerator, "load_state", "input_dir", 1, self.moved_if_saved)
        around(accelerator, "save_state", self._save_state)

    def _save_state(self, save_state: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        """Automatic checkpoint naming writes to the project's folder, and deletes there."""
        project = accelerator.project_configuration
        with patched(project, project_dir=self.moved(project.project_dir)):
            return save_state(accelerator, *args, **kwargs)

    def start_trainer(
        self, initialize: Any, trainer: Any, model: Any = None, args: Any = None, *more: Any, **kwargs: Any
    ) -> None:
        """Stands around `Trainer.__init__`. Nothing goes to the hub or to a tracker either."""
        from transformers import TrainingArguments
        from transformers.trainer_utils import get_last_checkpoint

        args = args or TrainingArguments()
        own = args.output_dir
        args.output_dir, args.push_to_hub, args.report_to = self.moved(own), False, []
        initialize(trainer, model, args, *more, **kwargs)

        def in_own_folder(checkpoint: Any) -> Any:
            if checkpoint is True and os.path.isdir(own) and not get_last_checkpoint(args.output_dir):
                return get_last_checkpoint(own) or True
            return self.moved_if_saved(checkpoint)

        Path(args.output_dir).mkdir(parents=True, exist_ok=True)
        # On the object, since a subclass's methods need not call the stock ones.
        change_argument(trainer, "train", "resume_from_checkpoint", 0, in_own_folder)
        change_argument(trainer, "save_model", "output_dir", 0, self.moved)
        trainer.push_to_hub = lambda *_, **__: trainer.save_model()
