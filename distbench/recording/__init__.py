"""`record` and `TrainerCallback`: the figures of a user's own training loop, as a result."""
