"""The time in each phase of a step: the log, its statistics and A/B comparisons."""
