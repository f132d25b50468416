"""The compile back ends: those of dynamo, and the exported ones."""
