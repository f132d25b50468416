"""`plan` and `tune`: what a run would need and how fast it would be, without running it."""
