"""Decides everything on plain data, and changes nothing."""
