"""`config=`: tells the three kinds of file apart by their keys, and reads ours."""

import os
from collections.abc import Mapping
from pathlib import Path

from shardwright.options import accelerate, deepspeed
from shardwright.options.document import Entry, read_document
from shardwright.options.reading import Reading
from shardwright.options.schema import NAMES, checked

# `shardwright launch` names here the file from which it has taken the shape of the job.
LAUNCHED_FROM = "SHARDWRIGHT_LAUNCHED_FROM"


def read_config(name: str) -> Reading:
    path = Path(name).expanduser()
    document, reading = read_document(path), Reading(path.parent)
    readers = {_read_ours: NAMES, accelerate.read_accelerate: accelerate.KEYS, deepspeed.read_deepspeed: deepspeed.KEYS}
    if path.suffix.lower() == ".json":  # where the keys do not decide
        readers = {_read_ours: NAMES, deepspeed.read_deepspeed: deepspeed.KEYS} | readers
    max(readers, key=lambda read: len(document.keys() & readers[read]))(document, reading)
    if os.environ.get(LAUNCHED_FROM) == str(path):
        used = {entry.name for entry in reading.launch.values()}
        reading.idle = [name for name in reading.idle if name not in used]
    return reading


def _read_ours(document: Mapping[str, Entry], reading: Reading) -> None:
    for key, entry in document.items():
        if key == "config":
            raise entry.error("a config file cannot name another.", "Put the settings in one file.")
        with entry.naming_the_line():
            if entry.value is not None or key not in NAMES:
                no_precision = key == "precision" and entry.off  # as accelerate spells it
                reading.options[key] = "auto" if no_precision else checked(key, entry.plain)
