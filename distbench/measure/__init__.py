"""Time, memory, FLOPs and quality."""
