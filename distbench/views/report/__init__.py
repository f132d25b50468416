"""`distbench report`: a page, Markdown and CSV files from a set of results."""
