"""scope-stats: time and memory by scope and module."""
