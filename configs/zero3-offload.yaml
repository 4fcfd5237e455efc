# DeepSpeed: everything is split, and kept in host memory between uses.
engine: deepspeed
zero_stage: 3
offload: all  # or `optimizer`, for its state alone
precision: bf16
