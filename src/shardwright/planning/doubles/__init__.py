"""A model's *double*: modules of the same classes and settings, with made-up fp32 weights in almost no memory.

The model may be on the meta device, quantized, or too large for the host, and nothing that the double does reaches it.
A *probe* is a small input for it.
"""

from shardwright.planning.doubles.arithmetic import running
from shardwright.planning.doubles.model import Double

__all__ = ["Double", "running"]
