"""This process: its device, its peers, its memory and its dtypes."""
