"""The verdict: the arms against an fp64 reference, and the timed graphs against eager code."""
