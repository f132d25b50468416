"""Shows results: as a table, as a report, and in wandb."""
