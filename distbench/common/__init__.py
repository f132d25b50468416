"""The console, secrets, text files, units and processes. Nothing here knows what a benchmark is."""
