# For long sequences: ranks of a group get the same batch, and each holds a part of its sequence.
engine: fsdp
context_parallel: 2  # the rank count must be a multiple of it
precision: bf16
chunked_loss: true  # or every rank would build the whole sequence's logits
activation_checkpointing: true
