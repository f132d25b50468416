"""What `tune` does: plans candidates, measures the most promising, and advises."""
