"""`distbench export`: a run's settings for accelerate, for transformers' Trainer, or as a script."""
