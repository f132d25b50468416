"""Running a benchmark as a job that always ends with a result."""
