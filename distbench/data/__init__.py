"""Makes batches, from random numbers or from a text file."""
