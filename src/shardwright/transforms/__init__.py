"""Changes to the model itself, which `apply.py` makes in order. None of them wraps it or changes what it computes."""
