"""Passes or fails results, for `compare` and `check`."""
