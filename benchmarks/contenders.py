"""Each way to set up training. A contender takes a model and an engine, and returns its step as a function."""

import functools
import importlib.util
import os
from contextlib import contextmanager
from unittest import mock

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

import shardwright as sw

ENGINES = {
    **{name: {"engine": name} for name in ("single", "ddp", "fsdp", "fairscale")},
    **{f"zero{stage}": {"engine": "deepspeed", "zero_stage": stage} for stage in (1, 2, 3)},
}


def optimizer(params):
    """AdamW's own bookkeeping would outweigh a trifling model's step."""
    params = list(params)
    return (torch.optim.AdamW if len(params) > 4 else torch.optim.SGD)(params, lr=1e-3)


def stepper(model, opt, backward=torch.Tensor.backward):
    def step(batch):
        loss = model(batch)
        backward(loss)
        opt.step()
        opt.zero_grad()
        return loss

    step.model, step.opt = model, opt
    return step


@contextmanager
def without_our_hooks():
    """shardwright hooks every optimizer of the process, and the other contenders must not pay for that."""
    with (
        mock.patch.dict(_global_optimizer_pre_hooks, clear=True),
        mock.patch.dict(_global_optimizer_post_hooks, clear=True),
    ):
        yield


def ours(model, engine):
    return stepper(*sw.prepare(model, optimizer(model.parameters()), **ENGINES[engine]))


def shard(model, mesh, **options):
    for module in (model.embedding, *model.layers):
        fully_shard(module, mesh=mesh, **options)
    # Backward needs these two at once.
    fully_shard([model.norm, model.head], mesh=mesh, reshard_after_forward=False, **options)
    return fully_shard(model, mesh=mesh, **options)


@functools.cache
def mesh():
    return init_device_mesh(sw.world().device.type, (sw.world().size,))


def by_hand(model, engine):
    device = sw.world().device
    if engine.startswith("zero"):
        return deepspeed_by_hand(model, int(engine[-1]))
    model = shard(model, mesh()) if engine == "fsdp" else model.to(device)
    if engine == "fairscale":
        from fairscale.nn.data_parallel import ShardedDataParallel
        from fairscale.optim import OSS

        opt = OSS(model.parameters(), torch.optim.AdamW, lr=1e-3)
        return stepper(ShardedDataParallel(model, opt, reduce_buffer_size=0), opt)
    if engine == "ddp":
        ids = None if device.type == "cpu" else [device.index]
        model = torch.nn.parallel.DistributedDataParallel(model, ids, gradient_as_bucket_view=True)
    return stepper(model, optimizer(model.parameters()))


def deepspeed_config(model, stage):
    size = sum(weight.numel() for weight in model.parameters())
    zero = {"stage": stage, "reduce_bucket_size": size, "allgather_bucket_size": size}
    return {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0, "zero_optimization": zero}


def deepspeed_by_hand(model, stage):
    import deepspeed

    config = deepspeed_config(model, stage)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer(model.parameters()), config=config)

    def step(batch):
        loss = engine(batch)
        engine.backward(loss)
        engine.step()
        return loss

    step.model = engine
    return step


@functools.cache
def accelerator(engine):
    from accelerate import Accelerator, DistributedDataParallelKwargs

    device = sw.world().device
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(device)
    views = DistributedDataParallelKwargs(gradient_as_bucket_view=True)
    made = Accelerator(cpu=device.type != "cuda", kwargs_handlers=[views])
    if engine == "fsdp":
        steer_to_fsdp(made, "Layer")
    return made


def steer(made, kind):
    """accelerate would choose neither FSDP nor DeepSpeed on CPU ranks or on simulated devices."""
    from accelerate import PartialState

    # Each prepared optimizer calls AcceleratorState(), which copies PartialState over the accelerator's state.
    made.state.distributed_type = PartialState().distributed_type = kind


def steer_to_fsdp(made, block):
    from accelerate import DistributedType, FullyShardedDataParallelPlugin

    steer(made, DistributedType.FSDP)
    made.state.fsdp_plugin = FullyShardedDataParallelPlugin(
        2, reshard_after_forward=True, auto_wrap_policy="transformer_based_wrap", transformer_cls_names_to_wrap=[block]
    )


def steer_to_deepspeed(made, config):
    from accelerate import DeepSpeedPlugin, DistributedType

    steer(made, DistributedType.DEEPSPEED)
    made.state.deepspeed_plugins = plugin = DeepSpeedPlugin(config, zero3_init_flag=False)
    made.deepspeed_engine_wrapped = None
    plugin.set_mixed_precision("no")
    plugin.select(_from_accelerator_state=True)


def with_accelerate(model, engine):
    made = accelerator(engine)
    if engine.startswith("zero"):
        steer_to_deepspeed(made, deepspeed_config(model, int(engine[-1])))
    model, opt = made.prepare(model, optimizer(model.parameters()))
    made._models.clear(), made._optimizers.clear()  # or they outlive the round
    return stepper(model, opt, made.backward)


@functools.cache
def fabric(engine):
    from lightning_fabric import Fabric
    from lightning_fabric.strategies import DDPStrategy, ModelParallelStrategy

    world = sw.world()
    strategy = {
        "single": lambda: "auto",
        "ddp": lambda: DDPStrategy(gradient_as_bucket_view=True),
        "fsdp": lambda: ModelParallelStrategy(lambda model, grid: shard(model, grid["data_parallel"]), world.size, 1),
    }[engine]()
    made = Fabric(accelerator=world.device.type, strategy=strategy, devices=world.size)
    made.launch()
    return made


def with_fabric(model, engine):
    model = fabric(engine).setup_module(model)
    return stepper(model, fabric(engine).setup_optimizers(optimizer(model.parameters())), fabric(engine).backward)


def contenders(engine):
    """Ours comes first, so that DeepSpeed is started on the right device for the others too."""
    found = {"shardwright": ours, "hand-written": by_hand}
    if engine != "fairscale":
        found["accelerate"] = with_accelerate
    has_fabric = importlib.util.find_spec("lightning_fabric") and sw.world().device.type in ("cpu", "cuda")
    if has_fabric and engine in ("single", "ddp", "fsdp"):
        found["Fabric"] = with_fabric
    return found
