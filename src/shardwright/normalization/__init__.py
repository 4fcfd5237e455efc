"""Carries out a plan on the model itself: registers, casts and places. Wraps nothing."""
