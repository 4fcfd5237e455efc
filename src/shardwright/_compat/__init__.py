"""Every private name of another library that shardwright uses, behind a function or a class of ours.

No other package touches such a name. Each one here has a canary in `tests/compat`, which checks the behaviour that we
rely on, so that an upgrade fails there and not silently in training.
"""
