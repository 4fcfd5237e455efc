"""The owner of gradient state. Engines and optimizers report to it, and nothing outside this package writes it.

`GradientState` follows one model's gradients through backward passes, and `Window` takes one optimizer from its
first micro-batch to its step. docs/architecture.md has the diagram.
"""
