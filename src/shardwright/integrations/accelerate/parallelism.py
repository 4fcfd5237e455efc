"""Describes our mesh in accelerate's terms: a `ParallelismConfig`, and a `DeviceMesh` with its names."""

from accelerate import ParallelismConfig
from accelerate.utils import TorchTensorParallelConfig
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardwright.distributed.groups import set_timeout
from shardwright.distributed.mesh import Mesh
from shardwright.options import Options
from shardwright.options.parallelism import SIZES, is_in_force


def describe(options: Options, mesh: Mesh, given: ParallelismConfig | None) -> ParallelismConfig:
    """Returns the sizes that are in force: the script's own object, if it has them."""
    context, data = mesh.context.size, mesh.data.size
    if options.engine != "fsdp" and mesh.batch.size == 1:
        shards = 1
    else:
        shards, rest = divmod(options.shard_size or mesh.loss.size, context)
        if rest or data % shards or (shards == 1 and context > 1):  # accelerate has no way to say that
            shards = data
    sequence = "sp_size" if is_in_force(options) and options.parallelism["sp_size"] > 1 else "cp_size"
    sizes = dict.fromkeys(SIZES, 1) | {"dp_replicate_size": data // shards, "dp_shard_size": shards}
    sizes |= {sequence: context, "tp_size": mesh.tensor.size}
    if given and all(getattr(given, name) == size for name, size in sizes.items()):
        return given
    # Its constructor needs transformers, which a plain model does not.
    handler = object.__new__(TorchTensorParallelConfig) if mesh.tensor.size > 1 else None
    return ParallelismConfig(**sizes, tp_handler=handler)


def device_mesh(config: ParallelismConfig, mesh: Mesh) -> DeviceMesh | None:
    """Every rank calls it. accelerate numbers the ranks as we do. Equal sizes share one mesh, and so its groups."""
    world = mesh.world
    if world.size == 1:
        return None
    key = (world.group, "accelerate", *(getattr(config, name) for name in SIZES))
    if key not in world.device_meshes:
        if config.sp_enabled:  # accelerate leaves this one to DeepSpeed
            shape = (mesh.data.size, mesh.context.size, mesh.tensor.size)
            made = init_device_mesh(world.device.type, shape, mesh_dim_names=("dp", "sp", "tp"))
        else:
            made = config.device_mesh or config.build_device_mesh(world.device.type)
        for group in made.get_all_groups():
            set_timeout(group, world.control.timeout)
        world.device_meshes[key] = made
    return world.device_meshes[key]
