"""Benchmarks models under FSDP and torch.compile. docs/results.md lists the public Python names."""

__version__ = "0.1.0"
