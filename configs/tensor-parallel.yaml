# For wide layers: ranks of a group get the same batch, and each holds a part of every layer's heads and features.
engine: fsdp
tensor_parallel: 2  # keep a group inside one node, since each layer waits for an all-reduce
precision: bf16
