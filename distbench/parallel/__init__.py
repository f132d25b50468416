"""The mesh, and one file for each strategy that spreads a model over it."""
