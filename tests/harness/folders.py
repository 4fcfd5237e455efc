"""Compares a folder that shardwright wrote with one that a library wrote in one process."""

import json

import torch
from safetensors.torch import load_file

from harness import assert_close


def files_in(folder):
    return sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())


def assert_same_files(ours, theirs, tolerance=1e-5):
    assert files_in(ours) == files_in(theirs)
    for name in files_in(theirs):
        if name.endswith(".safetensors"):
            assert_close(load_file(ours / name), load_file(theirs / name), tolerance)
        elif name.endswith(".bin"):
            assert_close(*(torch.load(folder / name) for folder in (ours, theirs)), tolerance)
        elif name.endswith(".json"):
            assert settings(ours / name) == settings(theirs / name), name
        else:
            assert (ours / name).read_text() == (theirs / name).read_text(), name


def settings(file):
    """peft writes its sets in any order."""
    return {k: sorted(v, key=str) if isinstance(v, list) else v for k, v in json.loads(file.read_text()).items()}
