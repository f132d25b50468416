"""The watchdog of one run, which sees to it that the run ends and leaves a result."""
