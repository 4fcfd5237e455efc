# DeepSpeed: whole weights on every rank; gradients and optimizer state are split.
engine: deepspeed
zero_stage: 2
precision: bf16
