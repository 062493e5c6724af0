"""The last steps of all ranks on one time axis."""
