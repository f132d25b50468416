"""The commands that pass or fail results: `compare` and `check`."""
