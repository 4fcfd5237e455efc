# Weights, gradients and optimizer state are split among all ranks.
engine: fsdp
precision: bf16
activation_checkpointing: true  # recomputes each block in the backward pass, to save activations
