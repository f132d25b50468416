"""Builds models, supplies their weights, and finds their blocks."""
