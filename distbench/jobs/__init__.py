"""Launches runs: on this machine, as a sweep, or through SLURM."""
