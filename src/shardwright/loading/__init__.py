"""Gives each tensor its value on this rank: from a weights file, from rank 0, or from its initializer."""
