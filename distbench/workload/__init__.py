"""From a config to a live model and the task that steps it."""
