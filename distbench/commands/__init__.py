"""One file for each command of `distbench`. Each has `main(arguments)`, which returns the exit code."""
