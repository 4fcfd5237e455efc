"""The training step and its data: optimizers, schedulers, clipping, loss scaling, averages and loaders."""
