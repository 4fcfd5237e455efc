"""Runs one part in this process, and appends each row to a file of JSON lines as soon as it is measured."""

import argparse
import gc
import importlib
import json
import logging
from pathlib import Path


def rows_of(part, shapes, tiny):
    from benchmarks.gpu import placement, step

    gc.freeze()  # a collection precedes every sample, and need not scan the libraries
    if part.startswith("step-"):
        return step.steps(part.removeprefix("step-"), shapes, tiny)
    parts = {"placement": placement.from_memory, "files": placement.from_files, "sweep": placement.sweep}
    return parts[part](shapes, tiny)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("part")
    parser.add_argument("shapes", nargs="+")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--simulated", action="store_true")
    flags = parser.parse_args()
    if flags.simulated:
        importlib.import_module("simgpu")
    from shardwright.distributed.world import world_rank

    logging.getLogger("shardwright").setLevel(logging.WARNING)
    for row in rows_of(flags.part, flags.shapes, flags.tiny):
        if world_rank() == 0:
            with flags.rows.open("a") as file:
                file.write(json.dumps(row) + "\n")


if __name__ == "__main__":
    main()
