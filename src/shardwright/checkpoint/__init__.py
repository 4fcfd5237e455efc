"""Checkpoints that resume on any engine and rank count, and exports."""
