"""`accelerate.Accelerator`, with models and optimizers sent through our pipeline."""

import inspect
from typing import Any

import accelerate

from shardwright.distributed.world import world_on
from shardwright.integrations.accelerate import state
from shardwright.integrations.accelerate.meetings import Meetings
from shardwright.integrations.accelerate.scaler import SCHEDULE, LossScaler
from shardwright.integrations.accelerate.settings import (
    TRANSLATED,
    deepspeed_plugin,
    report_idle,
    translate,
    with_default_engine,
)
from shardwright.integrations.accelerate.stepping import AUTOCAST, Stepping
from shardwright.integrations.accelerate.storing import Storing
from shardwright.options import resolve
from shardwright.options.schema import BUILDS_SECTIONS, require_known
from shardwright.pipeline import start
from shardwright.plugins import hide_broken_plugin
from shardwright.versions import warn_if_untested

hide_broken_plugin()
_SIGNATURE = inspect.signature(accelerate.Accelerator.__init__)


class Accelerator(Stepping, Storing):
    """accelerate's `Accelerator`, whose models and optimizers go through `prepare`. It keeps accelerate's conventions.

    Args:
        *args: The arguments of `accelerate.Accelerator`.
        **kwargs: Its keywords, and the fields of `Options`, such as `engine` and `hidden`.

    Example:
        accelerator = sw.Accelerator(mixed_precision="bf16", engine="fsdp")
        model, opt, loader = accelerator.prepare(model, opt, loader)
    """

    _may_show_sizes = True  # in `parallelism_config`

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        hide_broken_plugin()
        ours = {name: kwargs.pop(name) for name in list(kwargs) if name not in _SIGNATURE.parameters}
        for name in ours:
            require_known(name)
        arguments = dict(list(_SIGNATURE.bind(self, *args, **kwargs).arguments.items())[1:])
        said, implied = translate(arguments)
        self._settings = said | ours
        self._defaults = with_default_engine(
            self._settings, state.earlier_precision() | implied | {BUILDS_SECTIONS: True}
        )
        self._options = options = resolve(self._settings, self._defaults)
        self._world = world_on(options.device, options.timeout)
        if options.context_parallel * options.tensor_parallel > 1:  # the mesh must be the one that `prepare` will see
            self._options = options = start(self._settings, self._defaults)[0]
        warn_if_untested(self._world.is_main)
        shows_sizes = self._may_show_sizes and bool(options.parallelism)
        self._arrange_ranks(options, self._world, shows_sizes)
        self._plugins = arguments.get("fsdp_plugin"), deepspeed_plugin(arguments)
        self._unbound = []
        self._forced = False
        self._meetings = Meetings(self, self._world.control)

        plain = {name: value for name, value in arguments.items() if name not in TRANSLATED}
        if not plain.get("gradient_accumulation_plugin") and options.accumulate > 1:
            plain["gradient_accumulation_steps"] = options.accumulate
        with state.plain_start(self._world):
            super().__init__(**plain)
        is_overruled = options.accumulate not in (1, self.gradient_accumulation_steps)
        report_idle("an Accelerator with a gradient_accumulation_plugin", {"accumulate": is_overruled})
        self._settings["accumulate"] = 1  # windows are accelerate's
        state.publish(self, options, options.engine, self._world, *self._plugins)
        self._show_sizes(options, arguments.get("parallelism_config"), shows_sizes)
        self.native_amp = options.precision in AUTOCAST
        if options.precision == "fp16":
            self.scaler = LossScaler()
            if handler := self.scaler_handler:
                vars(self.scaler).update({name: getattr(handler, name) for name in SCHEDULE}, scale=handler.init_scale)

    @property
    def deepspeed_config(self) -> dict[str, Any]:
        """The DeepSpeed plugin's config, which accelerate has under this name too."""
        return self.deepspeed_plugin.deepspeed_config

    def wait_for_everyone(self) -> None:
        """Waits until every rank has made this call. After `timeout` it raises, and names the ranks that have not.

        Example:
            accelerator.wait_for_everyone()
        """
        self._meetings.meet("barrier()")

    def end_training(self) -> None:
        """Finishes the trackers. The process group stays until the exit, since a background save may need it.

        Example:
            accelerator.end_training()
        """
        for tracker in self.trackers:
            tracker.finish()
