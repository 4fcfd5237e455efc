"""Weights of any size that are quick to make, and to check on the device down to the last element."""

import json
import math

import torch
from safetensors.torch import save_file

from benchmarks.models import Llama

_PERIOD = 1_000_003  # a prime, so that a piece which lands in the wrong place shows
_FILE_BYTES = 5 * 10**9  # as is usual on the hub


class Weights:
    """A model's weights in host memory. Each repeats one run of random values, starting at a place of its own."""

    def __init__(self, shape, dtype):
        self.shape, self.dtype = shape, dtype
        self.table = torch.randn(_PERIOD, generator=torch.Generator().manual_seed(0)).to(dtype).repeat(2)
        self.tensors = {}
        for index, (name, weight) in enumerate(self.meta_model().named_parameters()):
            self.tensors[name] = torch.empty(weight.shape, dtype=dtype)
            for part, values in _repeats(self.tensors[name], self.table, index):
                part.copy_(values)
        self.sizes = {name: tensor.numel() for name, tensor in self.tensors.items()}

    def meta_model(self):
        with torch.device("meta"):
            return Llama(self.shape).to(self.dtype)

    def model(self):
        """A new model around the same memory."""
        model = self.meta_model()
        model.load_state_dict(self.tensors, assign=True)
        return model

    def move_to_files(self, folder):
        """Writes a sharded safetensors checkpoint, and frees the host memory."""
        count = max(math.ceil(sum(self.sizes.values()) * self.dtype.itemsize / _FILE_BYTES), 2)
        files = {name: f"model-{i * count // len(self.sizes)}.safetensors" for i, name in enumerate(self.sizes)}
        for file in sorted(set(files.values())):
            tensors = {name: self.tensors.pop(name) for name in files if files[name] == file}
            save_file(tensors, folder / file, {"format": "pt"})
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))

    def check(self, contender, placed, device, dtype, ranks):
        """Raises unless `placed` holds, by name, the first of `ranks` shares of every weight."""
        table = self.table.to(dtype).to(device)
        for index, (name, size) in enumerate(self.sizes.items()):
            tensor = placed[name].detach()
            right = (tensor.device, tensor.dtype, tensor.numel()) == (device, dtype, size // ranks)
            if not (right and all(part.eq(values).all() for part, values in _repeats(tensor, table, index))):
                raise AssertionError(f"{contender} placed {name} wrongly, so its figures would be false")


def _repeats(tensor, table, index):
    """Pairs the tensor's whole periods, and then its rest, with the values that belong there."""
    flat, start = tensor.view(-1), index * 7919 % _PERIOD
    values, rest = table[start : start + _PERIOD], len(flat) % _PERIOD
    if len(flat) >= _PERIOD:
        yield flat[: len(flat) - rest].view(-1, _PERIOD), values
    if rest:
        yield flat[-rest:], values[:rest]
