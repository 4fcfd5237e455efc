"""Runs a training step on tensors that have no memory, and notes what it would allocate."""
