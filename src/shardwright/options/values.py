"""Checks of one option's value. Each also reads the value from text, as variables and files give it."""

import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardwright.errors import ShardwrightError, suggest

Check = Callable[[str, Any], Any]

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_DTYPES = {
    **dict.fromkeys(("fp32", "float32"), torch.float32),
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp16", "float16"), torch.float16),
    **dict.fromkeys(("fp64", "float64"), torch.float64),
}


def _invalid(name: str, value: Any, fix: str) -> ShardwrightError:
    return ShardwrightError(f"{name}={value!r} is not valid.", fix)


def optional(check: Check) -> Check:
    def checked(name: str, value: Any) -> Any:
        absent = value is None or (isinstance(value, str) and value.strip().lower() in ("", "none", "null"))
        return None if absent else check(name, value)

    return checked


def one_of(*choices: str) -> Check:
    def checked(name: str, value: Any) -> str:
        if isinstance(value, str) and value.strip().lower() in choices:
            return value.strip().lower()
        raise _invalid(name, value, suggest(value, choices))

    return checked


def engine(name: str, value: Any) -> str:
    if staged := re.fullmatch(r"(?:deepspeed[-_ ]?)?(?:zero|stage)[-_ ]?([123])", str(value).strip().lower()):
        raise _invalid(name, value, f"Use engine='deepspeed', zero_stage={staged[1]}.")
    return one_of("auto", "single", "ddp", "fsdp", "deepspeed", "fairscale")(name, value)


def precision(name: str, value: Any) -> str:
    fixes = {
        "bfloat16": "Use precision='bf16' for mixed precision with fp32 masters, or 'bf16-true' for 16-bit weights.",
        "float16": "Use precision='fp16', which is mixed precision with fp32 masters.",
        "float32": "Use precision='fp32'.",
    }
    if fix := fixes.get(str(value).strip().lower().removeprefix("torch.")):
        raise _invalid(name, value, fix)
    return one_of("auto", "fp32", "bf16", "fp16", "bf16-true")(name, value)


def flag(name: str, value: Any) -> bool:
    text = str(value).strip().lower()
    if text not in _TRUTH:
        raise _invalid(name, value, "Use True or False.")
    return _TRUTH[text]


def flag_or_auto(name: str, value: Any) -> bool | str:
    text = str(value).strip().lower()
    if text != "auto" and text not in _TRUTH:
        raise _invalid(name, value, "Use True, False or 'auto'.")
    return _TRUTH.get(text, text)


def number(name: str, value: Any) -> float:
    try:
        if not isinstance(value, bool):
            return float(value)
    except (TypeError, ValueError):
        pass
    raise _invalid(name, value, "Use a number.")


def positive(name: str, value: Any) -> float:
    if not number(name, value) > 0:
        raise _invalid(name, value, "Use a number above 0.")
    return float(value)


def seconds(name: str, value: Any) -> float:
    found = positive(name, value.total_seconds() if hasattr(value, "total_seconds") else value)
    if found > 1e8:
        raise _invalid(name, value, "Use at most 1e8 seconds.")
    return found


def count(name: str, value: Any) -> int:
    found = number(name, value)
    if not math.isfinite(found) or found < 1 or found != int(found):
        raise _invalid(name, value, "Use a whole number, 1 or more.")
    return int(found)


def group_size(name: str, value: Any) -> int:
    if str(value).strip().lower() in ("true", "false", "auto"):
        raise _invalid(name, value, f"Give the number of ranks that share a batch, as in {name}=2. 1 turns it off.")
    return count(name, value)


def size(name: str, value: Any) -> int:
    return count(name, value) if number(name, value) else 0


def stage(name: str, value: Any) -> int:
    if number(name, value) not in (1, 2, 3):
        raise _invalid(name, value, "Choose from 1, 2, 3. Stage 0 is engine='ddp'.")
    return count(name, value)


def device(name: str, value: Any) -> str:
    if not isinstance(value, (str, torch.device)):
        raise _invalid(name, value, "Use 'auto', a device type such as 'cuda', or a torch.device.")
    return str(value).strip().lower()


def path(name: str, value: Any) -> str:
    if not isinstance(value, (str, os.PathLike)):
        raise _invalid(name, value, "Use a path or a name.")
    return os.fspath(value)


def dtype(name: str, value: Any, also: tuple[str, ...] = ()) -> Any:
    text = one_of(*_DTYPES, *also)(name, str(value).removeprefix("torch."))
    return _DTYPES.get(text, text)


def by_path(check: Check) -> Check:
    def checked(name: str, value: Any) -> dict[str, Any]:
        if isinstance(value, str) and all("=" in pair for pair in _parts(value)):
            value = dict(map(str.strip, pair.rsplit("=", 1)) for pair in _parts(value))  # type: ignore[misc]
        if value is None:
            return {}
        if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
            raise _invalid(name, value, "Use a dict from path to value; as text, `path=value,path=value`.")
        return {key: check(f"{name}[{key!r}]", item) for key, item in value.items()}

    return checked


def blocks(name: str, value: Any) -> tuple[str | type, ...]:
    items = _parts(value) if isinstance(value, str) else [value] if isinstance(value, type) else value
    if not isinstance(items, (list, tuple, set, frozenset)) or not all(isinstance(i, (str, type)) for i in items):
        raise _invalid(name, value, "Use a list of module classes, class names or paths.")
    return tuple(sorted(items, key=str))


def model_paths(name: str, value: Any) -> tuple[str, ...]:
    items = _parts(value) if isinstance(value, str) else () if value is None else value
    if not isinstance(items, (list, tuple, set, frozenset)) or not all(isinstance(i, str) and i for i in items):
        raise _invalid(name, value, "Use a list of paths, such as ['classifier']; as text, `path,path`.")
    return tuple(sorted(set(items)))


def _parts(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]
