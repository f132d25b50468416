"""Time, memory, FLOPs and accuracy."""
