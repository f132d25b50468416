"""Building models, filling their weights and making their batches."""
