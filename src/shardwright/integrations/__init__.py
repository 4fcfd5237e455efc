"""Fronts that put the pipeline behind the interface of another library."""
