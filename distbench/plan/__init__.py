"""Estimates what a run would need and how fast it would be, from a step on fake tensors."""
