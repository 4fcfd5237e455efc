# Weights, gradients and optimizer state stay in host memory, and the step runs on the CPU. Slow, and the smallest.
engine: fsdp
offload: all
precision: bf16
activation_checkpointing: true
