"""The simulated devices, with a gloo that takes their tensors as the real one takes CUDA's."""

import torch.distributed as dist

import simgpu  # noqa: F401

_init_process_group = dist.init_process_group


def init_process_group(backend=None, *args, **kwargs):
    if backend == "gloo" and dist.Backend.default_device_backend_map["sim"] == "gloo":
        backend = "cpu:gloo,sim:simccl"
    _init_process_group(backend, *args, **kwargs)


dist.init_process_group = init_process_group
