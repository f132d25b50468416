"""A user's own model: `parallelize`, and what a training loop needs beside it."""
