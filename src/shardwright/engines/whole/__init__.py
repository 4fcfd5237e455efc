"""Gives a prepared model ordinary parameters for a while: inside `unsharded`, and for the length of a `generate`.

- A *whole* parameter is a plain `nn.Parameter` with the full value, which stands in for the one that the engine runs.
- A *suspended* module has whole parameters, and nothing that the engine added to it. Running it takes no other rank.
"""
